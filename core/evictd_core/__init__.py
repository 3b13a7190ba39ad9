"""The arithmetic that the coordinator and the workers both need."""
