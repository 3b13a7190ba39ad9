"""Embedding tables that take any ID, are safe to evict from, and give memory back.

    forward    tbe → inputs/ → lookup/bags → lifecycle: distinct, find, restore, admit, add, track → lookup/outputs
    backward   gradients/backward → gradients/sums → lifecycle → RowStore.update → optimizers
    evict      tbe → lifecycle: eviction/victims → spill/ → RowStore.remove → ghosts

`tbe`, `serving` and `config` have the public classes, which check arguments and take the lock. `training` says when
rows change, and `habits` warns of what passes them by. `storage/` alone knows how a row is kept, `saving/` how it is
stored, and `native/` how kernels are compiled and run.

A kernel serves all tables in one call. `tests/worker/tables/reference.py` is a plain model that pins the results.
"""

from evictd_core.installing import FOR_TABLES, require_worker_extra

require_worker_extra(__name__, FOR_TABLES, ModuleNotFoundError)

# ruff: noqa: E402
from evictd_worker.tables.config import Table
from evictd_worker.tables.serving import ServingTBE
from evictd_worker.tables.spill.settings import Spill
from evictd_worker.tables.tbe import DynamicTBE

__all__ = ["DynamicTBE", "ServingTBE", "Spill", "Table"]
