"""The engine and the plain model in `reference.py`, driven through the same random histories."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from evictd_worker.tables import DynamicTBE, ServingTBE, Table
from tests.worker.tables.driving import Allowance
from tests.worker.tables.reference import ReferenceTable

LR, SEED, UNLIMITED = 0.05, 7, 10**9
AWKWARD = [0, -1, -(2**63), 2**63 - 1]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual.detach().numpy().ravel(), np.ravel(expected), rtol=2e-4, atol=2e-5)


class History:
    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.batch, self.universe = (500, 6000) if seed % 7 == 5 else (25, 120)
        self.tables = [self.random_table(f"t{number}") for number in range(rng.integers(2, 6))]
        self.optimizer = ["sgd", "adagrad", "rowwise_adagrad", "adam"][seed % 4]
        self.model = {table.name: ReferenceTable(table, self.optimizer, LR, SEED) for table in self.tables}
        self.keys = {f"{feature}@{table.name}": table for table in self.tables for feature in table.features}
        self.now, self.pending = 0.0, []
        self.tbe, self.serving = self.new_tbe(), ServingTBE("tbe", self.tables)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def some(self, items):
        return [
            list(items)[k] for k in self.rng.permutation(len(items))[: self.rng.integers(1, len(items) + 1)]
        ]

    def ids(self, count):
        ranks = (self.rng.random(count) ** 2 * self.universe).astype(int).tolist()
        return [AWKWARD[rank] if rank < len(AWKWARD) else rank * 2**33 - rank for rank in ranks]

    def random_table(self, name):
        options = self.pick(
            {}, {}, {"evictable": False}, {"ttl_steps": self.pick(3, 35)}, {"ttl_seconds": 40}
        )
        options |= self.pick({}, {}, {"admit_after": 2, "sketch_bytes": 1024}, {"admit_probability": 0.6})
        return Table(
            name,
            self.pick(1, 4, 19),
            policy=self.pick("blend", "blend", "lru", "lfu", "l2", "score"),
            pooling=self.pick("sum", "mean"),
            features=self.pick((), (), ["shared"], [f"{name}a", f"{name}b"]),
            pinned=self.ids(self.pick(0, 0, 6)),
            **options,
        )

    def new_tbe(self):
        return DynamicTBE(
            "tbe", self.tables, optimizer=self.optimizer, lr=LR, seed=SEED, clock=lambda: self.now
        )

    def gates(self):
        """Two that answer alike: one for the engine, which is set, and one for the model."""
        rows = self.pick(UNLIMITED, UNLIMITED, 0, self.batch // 3)
        self.tbe.set_gate(ours := Allowance(rows))
        return ours, Allowance(rows)

    def take_step(self, ids_by_key, gate):
        by_table = {}
        for key, ids in ids_by_key.items():
            by_table.setdefault(self.keys[key].name, []).extend(ids)
        for table in self.model.values():
            table.tick(self.now)
        wanted = {
            name: table.look_up(by_table[name]) for name, table in self.model.items() if name in by_table
        }
        question = {name: len(new) for name, new in wanted.items() if new}
        for name, allowed in (gate.admit(question) if question else {}).items():
            self.model[name].admit(wanted[name], allowed)

    # The actions.

    def forward(self, training=True):
        self.now += self.pick(0, 1, 9)
        (our_gate, gate), form, bags = (
            self.gates(),
            self.pick("bare", "bags", "jagged"),
            self.rng.integers(1, 9),
        )
        ids = {key: self.ids(self.rng.integers(self.batch)) for key in self.some(self.keys)}
        bounds = {
            key: range(len(own) + 1)
            if form == "bare"
            else [0, *sorted(self.rng.integers(len(own) + 1, size=bags - 1)), len(own)]
            for key, own in ids.items()
        }
        weighted = form != "bare" and self.pick(True, False)
        scales = {
            key: torch.tensor(self.rng.random(len(own)) + 0.5).float().requires_grad_()
            for key, own in ids.items()
        }
        outputs = self.call(form, ids, bounds, scales if weighted else None, training)
        if training:
            self.take_step(ids, gate)
        assert our_gate.questions == gate.questions

        for key, output in outputs.items():
            table, lookups = self.keys[key], []
            expected = np.zeros((len(bounds[key]) - 1, table.dim))
            for bag, (start, stop) in enumerate(pairwise(bounds[key])):
                for i in range(start, stop):
                    if row := self.model[table.name].rows.get(ids[key][i]):
                        share = 1 / (stop - start) if table.pooling == "mean" else 1
                        factor = share * scales[key][i].item() if weighted else share
                        expected[bag] += factor * row.weights
                        lookups.append((i, bag, row, factor, share * row.weights))
            assert_close(output, expected)
            if training:
                self.pending.append(
                    (output, lookups, scales[key] if weighted else None, form == "jagged" and outputs)
                )

    def call(self, form, ids, bounds, scales, training):
        tensors = {key: torch.tensor(own, dtype=torch.int64) for key, own in ids.items()}
        self.tbe.train(training)
        if form == "bare":
            return self.tbe(tensors)
        if form == "bags":
            starts = {key: torch.tensor(own[:-1], dtype=torch.int32) for key, own in bounds.items()}
            return self.tbe({key: (tensors[key], starts[key], scales and scales[key]) for key in ids})
        offsets = torch.tensor(np.cumsum([0, *(n for own in bounds.values() for n in np.diff(own))]))
        weights = scales and torch.cat(list(scales.values()))
        joined = self.tbe.jagged(torch.cat(list(tensors.values())), offsets, weights, features=list(ids))
        return dict(zip(ids, joined.split([self.keys[key].dim for key in ids], dim=1), strict=True))

    def evaluate(self):
        self.forward(training=False)

    def observe(self):
        our_gate, gate = self.gates()
        ids = {key: self.ids(self.rng.integers(self.batch)) for key in self.some(self.keys)}
        self.tbe.observe({key: torch.tensor(own, dtype=torch.int64) for key, own in ids.items()})
        self.take_step(ids, gate)
        assert our_gate.questions == gate.questions

    def backward(self):
        """Some outputs of any earlier forwards, of which those from one jagged call go together."""
        chosen = self.some(self.pending) if self.pending else []
        due = [
            each
            for each in self.pending
            if any(each is one or (each[3] and each[3] is one[3]) for one in chosen)
        ]
        self.pending = [each for each in self.pending if not any(each is one for one in due)]
        gradients = [torch.tensor(self.rng.random(each[0].shape) + 0.5).float() for each in due]
        torch.autograd.backward([each[0] for each in due], gradients, retain_graph=True)
        for (_, lookups, scales, _), gradient in zip(due, gradients, strict=True):
            for _, bag, row, factor, _ in lookups:
                row.terms.append(factor * gradient[bag].double().numpy())
            if scales is not None:
                expected = np.zeros(len(scales))
                for i, bag, _, _, sensitivity in lookups:
                    expected[i] = gradient[bag].numpy() @ sensitivity
                assert_close(scales.grad, expected)
        for table in self.model.values():
            table.update()

    def evict(self):
        keep = {
            name: int(len(self.model[name].rows) * self.pick(0, 0.5, 0.9, 0.9, 2))
            for name in self.some(self.model)
        }
        assert self.tbe.evict(keep) == {name: self.model[name].evict(count) for name, count in keep.items()}

    def insert(self):
        table, (_, gate) = self.pick(*self.tables), self.gates()
        rows = {id_: self.rng.random(table.dim) for id_ in self.ids(self.batch // 2)}
        refused = self.tbe.insert(
            table.name, torch.tensor(list(rows)), torch.tensor(np.array(list(rows.values())))
        )
        self.model[table.name].insert(rows, gate.rows)
        assert refused.tolist() == [id_ for id_ in rows if id_ not in self.model[table.name].rows]

    def add_scores(self):
        for name in (table.name for table in self.tables if table.policy == "score"):
            ids, scores = self.ids(self.batch), self.rng.integers(-3, 4, self.batch).astype(np.float32)
            self.tbe.add_scores(name, torch.tensor(ids), torch.tensor(scores))
            for id_, score in zip(ids, scores, strict=True):
                if row := self.model[name].rows.get(id_):
                    row.score += score

    def restart(self):
        state, self.tbe, self.pending = self.tbe.state_dict(), self.new_tbe(), []
        self.tbe.load_state_dict(state)
        for table in self.model.values():
            table.totals.clear()
            table.ages.clear()

    def export(self):
        self.serving.apply_export(self.tbe.export())
        for key, table in self.keys.items():
            rows = self.model[table.name].rows
            assert self.serving.ids(table.name).tolist() == sorted(rows)
            served = self.serving({key: torch.tensor(list(rows), dtype=torch.int64)})[key]
            assert_close(served, [row.weights for row in rows.values()])

    def check(self):
        assert self.tbe.stats() == {name: table.stats() for name, table in self.model.items()}
        assert self.tbe.counts() == {name: len(table.rows) for name, table in self.model.items()}
        for name, table in self.model.items():
            held, rows = self.tbe.snapshot(name), [table.rows[id_] for id_ in sorted(table.rows)]
            assert held["ids"].tolist() == sorted(table.rows)
            assert held["scores"].tolist() == [row.score for row in rows]
            assert held["last_seen"].tolist() == [row.seen for row in rows]
            assert held["ghosts"].numpy().view(np.uint64).tolist() == table.ghosts.as_stored()
            assert held["clock_marks"].tolist() == list(map(list, table.marks))
            assert_close(held["weights"], [row.weights for row in rows])
            assert_close(held["optimizer_state"], [row.state for row in rows])


ACTIONS = {"forward": 8, "backward": 5, "evict": 4, "observe": 2, "export": 1.5, "evaluate": 1, "insert": 1}
ACTIONS |= {"add_scores": 1, "restart": 0.4}


@pytest.mark.parametrize("seed", range(16))
def test_a_random_history_gives_the_same_outputs_rows_and_totals(seed, monkeypatch):
    if seed % 3 == 0:  # Even the smallest batch is cut into pieces for threads.
        monkeypatch.setattr("evictd_worker.tables.native.threads._LEAST_WORK", 16)
        monkeypatch.setattr("evictd_worker.tables.native.threads._openmp_parallel", None)
        torch.set_num_threads(2)
    history, chances = History(seed), np.array(list(ACTIONS.values()))
    for action in history.rng.choice(list(ACTIONS), 50, p=chances / chances.sum()):
        getattr(history, action)()
        history.check()
