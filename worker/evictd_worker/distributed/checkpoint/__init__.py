"""Checkpoints in `torch.distributed.checkpoint`'s folders, which load at another world size or sharding.

That library reshards tensors of a fixed shape, and a dynamic table has none. So each rank streams its part of each
table into frames of its own, and on loading each rank builds its part from the frames that overlap it.

`save` and `load` take that library's steps themselves, so that all ranks fail or none. `folder` and `manifest` make the
commit atomic, `stored` and `extents` read any checkpoint, and the other modules find a home for what is no dynamic
table.
"""

from evictd_worker.distributed.checkpoint.load import load_checkpoint
from evictd_worker.distributed.checkpoint.planner import DynamicLoadPlanner
from evictd_worker.distributed.checkpoint.save import save_checkpoint

__all__ = ["DynamicLoadPlanner", "load_checkpoint", "save_checkpoint"]
