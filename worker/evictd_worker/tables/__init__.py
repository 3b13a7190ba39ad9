"""Embedding tables that take any ID, are safe to evict from, and give memory back.

`tbe` is the way in. A forward goes through `inputs` (checks), `ledger` (admission and scores) and `weights`
(pooling); its gradient comes back through `backward` and `optimizers`. `rows` holds what they work on.
"""

from evictd_worker.tables.config import Table
from evictd_worker.tables.serving import ServingTBE
from evictd_worker.tables.tbe import DynamicTBE

__all__ = ["DynamicTBE", "ServingTBE", "Table"]
