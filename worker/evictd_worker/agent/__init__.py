"""The agent: a state machine without sockets, threads or clocks, and the thin shell that runs it."""

import os

# With fork support, gRPC logs at each fork of a DataLoader or hangs in it. Forked children never use the
# agent's channel, so they need none. gRPC reads this when it is first imported.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

from evictd_proto.channel import Credentials
from evictd_worker.agent.agent import Agent

__all__ = ["Agent", "Credentials"]
