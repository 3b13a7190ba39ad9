"""What `RowStore` promises to the code that builds on it."""

import numpy as np
import torch

from evictd_worker.tables import Table
from evictd_worker.tables.native.parts import one_part, parts_of
from evictd_worker.tables.storage import ABSENT, Chunk, RowStore
from evictd_worker.tables.storage.store import CHUNK_BYTES


def test_rows_come_back_as_they_were_written_in_chunks_of_bounded_size():
    store, ids = RowStore([Table("t", 300, dtype=torch.float16)], 0, [2]), np.arange(20_000) * -7
    weights, state = torch.randn(len(ids), 300).half(), torch.randn(len(ids), 2)
    store.write(0, Chunk(ids, weights, state, ids.astype(np.float32), -ids))
    chunks = list(store.read(0, store.find(one_part(0, len(ids)), ids)))
    assert len(chunks) > 2
    assert max(sum(field.nbytes for field in chunk) for chunk in chunks) <= CHUNK_BYTES
    for written, read in zip((ids, weights, state, ids, -ids), zip(*chunks, strict=True), strict=True):
        assert np.array_equal(written, np.concatenate(read))


def test_rows_that_leave_can_be_read_by_a_hook_and_written_back():
    store, kept = RowStore([Table("a", 2), Table("b", 3)], 0, [0, 1]), []
    parts, ids = parts_of(np.arange(2), np.array([4, 4]))[0], np.arange(8)
    rows = store.add(parts, ids)
    (before,) = store.read(1, rows[4:])

    def keep(leaving):
        for table, start, stop, *_ in leaving.parts.tolist():
            kept.extend((table, chunk) for chunk in store.read(table, leaving.rows[start:stop]))

    store.on_leave.append(keep)
    store.remove(store.select(parts_of(np.arange(2), np.array([1, 2]))[0], rows[[0, 4, 6]]))
    assert ids[store.find(parts, ids) == ABSENT].tolist() == [0, 4, 6]
    for table, chunk in kept:
        store.write(table, chunk)
    (after,) = store.read(1, store.find(parts, ids)[4:])
    assert torch.equal(after.weights, before.weights)
    assert store.counts.tolist() == [4, 4]
