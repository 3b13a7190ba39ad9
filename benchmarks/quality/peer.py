"""TorchRec's managed collision (MCH) at its best: with the split and the policies that hindsight would choose."""

from functools import cache

import numpy as np
import torch

from benchmarks.quality.model import bare_row_bytes, make_tbe, train
from benchmarks.tables_peers import MCH_POLICIES, jagged, managed_collision
from benchmarks.workloads import in_batches


class Peer:
    def __init__(self, log):
        self._log, self._mapped = log, cache(self._map)

    def best_setup(self, budget):
        """Weights for the split, and each table's policy. It tries splits, and then one table's policy at a time."""
        distinct = self._log.distinct.astype(float)
        favouring_one = 1 + 4 * (len(distinct) - 1) * np.eye(len(distinct)) - np.eye(len(distinct))
        splits = map(tuple, (np.ones_like(distinct), np.sqrt(distinct), distinct, *favouring_one))
        quality = cache(lambda setup: self.train(budget, *setup, torch.float32, seed=0))
        best = max(((split, ("DistanceLFU",) * len(distinct)) for split in splits), key=quality)
        for table in range(len(distinct)):
            split, policies = best
            others = ((*policies[:table], policy, *policies[table + 1 :]) for policy in MCH_POLICIES)
            best = max(((split, each) for each in others), key=quality)
        return best

    def train(self, budget, split, policies, dtype, seed):
        """MCH says which ID gets which row. The rows are the same as evictd's, with no limit of their own."""
        sizes = np.array([bare_row_bytes(dtype) + bookkeeping_bytes(policy) for policy in policies])
        rows = _fill_up(budget, np.array(split), (self._log.distinct + 1) * sizes) // sizes
        ids = dict(zip(self._log.ids, map(self._mapped, self._log.ids, rows.tolist(), policies), strict=True))
        return train(self._log, make_tbe(self._log, seed, dtype), ids)

    def _map(self, table, rows, policy):
        """The row of each lookup. One that changes hands gets a new number, and so fresh weights and state at once."""
        ids = self._log.ids[table]
        if rows > len(np.unique(ids)):
            return ids
        mch, numbers, parts = managed_collision(rows - 1, policy, interval=1), torch.arange(rows), []
        for batch in in_batches(ids, self._log.batch_size):
            slots = mch(jagged(torch.tensor(batch)))["ids"].values()
            if (evicted := mch.evict()) is not None:
                numbers[evicted] += rows
            parts.append(numbers[slots])
        return torch.cat(parts).numpy()


@cache
def bookkeeping_bytes(policy):
    """For each row. Its buffers for a batch are not charged."""
    buffers = managed_collision(999, policy, 1).buffers()
    return sum(buffer.element_size() for buffer in buffers if buffer.numel() == 1000)


def _fill_up(budget, weights, most):
    """Bytes in proportion to the weights. What a table has no IDs for goes to the others."""
    shares = np.zeros(len(weights), np.int64)
    for table in (order := np.argsort(most / weights)):
        left = weights[order[np.flatnonzero(order == table)[0] :]].sum()
        shares[table] = min(most[table], (budget - shares.sum()) * weights[table] / left)
    return shares
