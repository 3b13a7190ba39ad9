"""The production state machines of both ends, on a seeded fake clock and network."""
