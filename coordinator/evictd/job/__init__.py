"""The coordinator's state machine. Nothing in this package touches a socket, a thread or a clock."""
