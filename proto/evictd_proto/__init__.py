"""The wire protocol between workers, operators and the coordinator."""

PROTOCOL = 4
OLDEST_PROTOCOL = 1
"""What each end still speaks with a peer that knows no better."""
DEFAULT_ADDRESS = "127.0.0.1:7451"
