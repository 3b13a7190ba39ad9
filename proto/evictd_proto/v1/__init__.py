"""Version 1 of the protocol. The `_pb2` modules are generated: run `make proto`."""
