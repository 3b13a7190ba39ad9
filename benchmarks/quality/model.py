"""The logs, and the one model that every method trains on them."""

from dataclasses import dataclass

import numpy as np
import torch

from benchmarks.workloads import flights, in_batches, movielens, purchases
from evictd_worker import DynamicTBE, Table

DIM, DENSE_RATE, INIT_RANGE = 32, 0.05, (-0.01, 0.01)


@dataclass
class Log:
    name: str
    ids: dict[str, np.ndarray]
    labels: np.ndarray
    batch_size: int
    row_rate: float

    def __post_init__(self):
        self.distinct = np.array([len(np.unique(column)) for column in self.ids.values()])
        self.full_bytes = int(self.distinct.sum()) * bare_row_bytes(torch.float32)
        """What static tables with a row for every ID take."""


def bare_row_bytes(dtype):
    """Weights, and row-wise Adagrad's one float."""
    return DIM * dtype.itemsize + 4


def _rated_highly():
    ratings = movielens()
    return ratings and {
        "user": ratings["userId"],
        "movie": ratings["movieId"],
        "label": ratings["rating"] >= 4,
    }


LOGS = {
    "MovieLens": (_rated_highly, 128, 0.1),
    "flights": (lambda: flights(labelled=True), 256, 0.02),
    "purchases": (purchases, 1024, 0.2),
}
"""With its batch size, and the rows' learning rate: the best without a limit of 0.01, 0.02, 0.05, 0.1 and 0.2."""


def read_log(name):
    read, *settings = LOGS[name]
    if columns := read():
        labels = columns.pop("label").astype(np.float32)
        return Log(name, columns, labels, *settings)
    return None


def make_tbe(log, seed, dtype=torch.float32, **options):
    tables = [Table(name, DIM, dtype=dtype, init_range=INIT_RANGE) for name in log.ids]
    return DynamicTBE("tbe", tables, optimizer="rowwise_adagrad", lr=log.row_rate, seed=seed, **options)


def train(log, tbe, ids=None, after_step=lambda: None):
    """A factorization machine under log loss. Returns its AUC, with each batch scored before it is learned from.

    A row's first column is its ID's bias, and the others meet those of each other table in a dot product.
    Each table has a dense vector that is added to its rows, so a row that is missing stands for an average ID.
    """
    columns = list((ids or log.ids).values())
    biases, squares = np.zeros((2, len(columns), DIM), np.float32)
    scores, offsets = [], torch.arange(len(columns) * log.batch_size + 1)
    for labels, *batch in zip(*(in_batches(a, log.batch_size) for a in (log.labels, *columns)), strict=True):
        values = torch.from_numpy(np.concatenate(batch))
        rows = tbe.jagged(values, offsets[: len(values) + 1])
        vectors = rows.detach().numpy().reshape(len(labels), -1, DIM) + biases
        # By hand, since autograd and a dense optimizer would take four fifths of the step.
        slopes = vectors.sum(1, keepdims=True) - vectors
        slopes[..., 0] = 2
        scores.append(np.einsum("etd,etd->e", slopes, vectors) / 2)
        slopes[..., 0] = 1
        slopes *= ((np.tanh(scores[-1] / 2) / 2 + 0.5 - labels) / len(labels))[:, None, None]
        rows.backward(torch.from_numpy(slopes).view_as(rows))
        squares += np.square(gradient := slopes.sum(0))
        biases -= DENSE_RATE * gradient / (np.sqrt(squares) + 1e-10)
        after_step()
    return area_under_curve(np.concatenate(scores), log.labels)


def area_under_curve(scores, labels):
    _, which, counts = np.unique(scores, return_inverse=True, return_counts=True)
    ranks = (counts.cumsum() - (counts - 1) / 2)[which]
    positives = int(labels.sum())
    wins = ranks[labels == 1].sum() - positives * (positives + 1) / 2
    return float(wins / (positives * (len(labels) - positives)))
