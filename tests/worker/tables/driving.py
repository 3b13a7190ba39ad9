"""Short ways to drive a TBE. Most work on one table, called "t"."""

import torch

from evictd_worker.tables import DynamicTBE, Table


def ids(*values):
    return torch.tensor(values, dtype=torch.int64)


def one_table(dim=4, *, optimizer="sgd", lr=0.1, **options):
    return DynamicTBE("tbe", [Table("t", dim, **options)], optimizer=optimizer, lr=lr)


def look(tbe, *values):
    return tbe({"t": ids(*values)})["t"]


def train(tbe, *values):
    look(tbe, *values).sum().backward()


def live(tbe, table="t"):
    return tbe.ids(table).tolist()


def weights(tbe, *values, table="t"):
    return tbe.read(table, ids(*values))["weights"]


def same_tensors(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


class Allowance:
    """A gate that lets in a fixed number of rows, and notes what it was asked."""

    def __init__(self, rows):
        self.rows, self.questions = rows, []

    def admit(self, wanted):
        self.questions.append(dict(wanted))
        granted = {}
        for table, count in wanted.items():
            granted[table] = min(count, self.rows)
            self.rows -= granted[table]
        return granted
