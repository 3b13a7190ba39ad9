"""Dynamic tables across ranks: replicas, row shards and checkpoints."""
