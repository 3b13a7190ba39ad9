"""Dynamic tables across ranks: replicas, row shards and checkpoints."""

from evictd_worker.distributed.checkpoint import load_checkpoint, save_checkpoint
from evictd_worker.distributed.replicas import ReplicatedTBE
from evictd_worker.row_shards import row_shard

__all__ = ["ReplicatedTBE", "load_checkpoint", "row_shard", "save_checkpoint"]
