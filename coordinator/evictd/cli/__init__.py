"""The `evictd` command."""
