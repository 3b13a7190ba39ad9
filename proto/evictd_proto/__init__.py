"""The wire protocol between workers, operators and the coordinator."""
