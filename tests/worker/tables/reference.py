"""What a table does, in plain Python: a dict of rows, one ID at a time.

It shares no code with the engine. It is the behaviour of version 0.1.0, which stored rows depend on, so a change to
the engine that needs a change here changes users' results. Clocks here never jump, and weights are float32.
"""

import hashlib
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from evictd_core.tables import AGE_BOUNDS, TableStats

F32 = np.float32


def mix64(bits):
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        bits = (bits % 2**64 ^ bits % 2**64 >> 33) * factor % 2**64
    return bits ^ bits >> 33


def mix32(bits):
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        bits = (bits ^ bits >> shift) * factor % 2**32
    return bits


def signed(bits, width):
    return bits - (bits >> width - 1 << width)


def place(hashed, count):
    return (hashed >> 32) * count >> 32


@dataclass(eq=False)
class Row:
    weights: np.ndarray
    state: np.ndarray
    score: np.float32
    seen: int
    terms: list = field(default_factory=list)
    """The gradients of the present backward pass."""


class Ghosts:
    """Queues of four, newest first, of the tops of the hashes of evicted IDs, and their scores up to 31."""

    def __init__(self):
        self.queues = [[None] * 4]

    def top(self, hashed, bits):
        """So many bits beyond those that its queue implies."""
        unknown = max(64 - (len(self.queues).bit_length() - 1) - bits, 17)
        return hashed >> unknown << unknown

    def fit(self, rows, *, may_shrink=True):
        paid, size = max(2 * rows, 4 * rows - 2464), 16 * len(self.queues)
        if size < 0.68 * paid or (may_shrink and size > paid + 16):
            old, self.queues = self.queues, [[None] * 4 for _ in range(int(0.9 * paid) // 16 + 1)]
            self.push(queue[way] for way in (3, 2, 1, 0) for queue in old if queue[way])

    def push(self, ghosts):
        for hashed, score in ghosts:
            queue = self.queues[place(hashed, len(self.queues))]
            del queue[queue.index(None) if None in queue else 3]
            queue.insert(0, (self.top(hashed, 27), score))

    def remember(self, rows):
        ghosts = [(mix64(id_), int(min(max(row.score, 1), 31))) for id_, row in rows]
        self.push(sorted(ghosts, key=lambda ghost: signed(ghost[0], 64)))

    def recall(self, id_):
        """Its scores, newest first. An ID that was inserted and evicted again has two."""
        queue, scores = self.queues[place(mix64(id_), len(self.queues))], []
        for way, ghost in enumerate(queue):
            if ghost and self.top(ghost[0], 23) == self.top(mix64(id_), 23):
                queue[way] = None
                scores.append(F32(ghost[1]))
        return scores

    def as_stored(self):
        def whole(hashed, score):
            return hashed | 1 << 16 | int(F32(score).view(np.uint32)) >> 16

        return [[whole(*ghost) if ghost else 0 for ghost in queue] for queue in self.queues]


class ReferenceTable:
    def __init__(self, table, optimizer, lr, seed):
        self.table, self.optimizer, self.lr, self.seed = table, optimizer, lr, seed
        self.rows, self.step, self.marks, self.ghosts = {}, 0, [], Ghosts()
        self.sketch, self.sightings = Counter(), 0
        self.totals, self.ages = Counter(), []

    def salt(self, purpose):
        digest = hashlib.blake2b(f"{purpose}:{self.seed}:{self.table.name}".encode(), digest_size=8).digest()
        return int.from_bytes(digest, "little") >> 1

    def new_row(self, id_, score):
        hashed, (low, high), dim = mix64(id_ ^ self.salt("weights")), self.table.init_range, self.table.dim
        draws = [mix32((hashed + column * 0x9E3779B9) % 2**32 ^ hashed >> 32) for column in range(dim)]
        weights = [signed(draw, 32) * (high - low) / 2**32 + (low + high) / 2 for draw in draws]
        width = {"sgd": 0, "adagrad": dim, "rowwise_adagrad": 1, "adam": 2 * dim + 1}[self.optimizer]
        return Row(np.array(weights), np.zeros(width), F32(score), self.step)

    def tick(self, now):
        self.step += 1
        steps, seconds, limits = self.table.ttl_steps, self.table.ttl_seconds, []
        if steps and self.step % max(1, steps // 16) == 0:
            limits.append(steps)
        if seconds:
            while self.marks and now - self.marks[0][1] > seconds:
                limits.append(self.step - self.marks.pop(0)[0] - 1)
            if self.marks and now // (seconds / 16) <= self.marks[-1][1] // (seconds / 16):
                self.marks.pop()
            self.marks.append((self.step, now))
        if limits:
            self.remove([id_ for id_ in self.unpinned() if self.step - self.rows[id_].seen > min(limits)])

    def look_up(self, ids):
        """Returns the new IDs that deserve a row, and how often each came."""
        missed = {}
        for id_, count in Counter(ids).items():
            if row := self.rows.get(id_):
                row.seen, row.score = self.step, row.score + F32(count * (self.table.policy != "score"))
            else:
                missed[id_] = count
        self.totals.update(lookups=len(ids), misses=sum(missed.values()))
        passed = self.often_enough(missed) & self.lucky(missed) | set(self.table.pinned)
        return {id_: count for id_, count in missed.items() if id_ in passed}

    def often_enough(self, missed):
        needed, size = self.table.admit_after, self.table.sketch_bytes
        if needed == 1:
            return set(missed)
        if self.sightings >= size // 16:
            self.sketch, self.sightings = Counter({cell: n // 2 for cell, n in self.sketch.items()}), 0
        self.sightings += len(missed)
        hashes = {id_: mix64(id_ ^ self.salt("admission")) for id_ in missed}
        cells = {
            id_: [(place(h, size // 64), k, h >> 4 * k & 15) for k in range(4)] for id_, h in hashes.items()
        }
        for id_, count in missed.items():
            for cell in cells[id_]:
                self.sketch[cell] = min(self.sketch[cell] + count, needed)
        return {id_ for id_ in missed if all(self.sketch[cell] == needed for cell in cells[id_])}

    def lucky(self, missed):
        salt, chance = mix64(self.salt("admission") ^ self.step), self.table.admit_probability
        return {
            id_ for id_, count in missed.items() if (mix64(id_ ^ salt) >> 32) / 2**32 >= (1 - chance) ** count
        }

    def ration(self, merits, allowed):
        best = sorted(merits, key=lambda id_: (np.inf if id_ in self.table.pinned else merits[id_], id_))
        self.totals.update(turned_away=max(0, len(merits) - allowed))
        return best[::-1][:allowed]

    def admit(self, wanted, allowed):
        if admitted := self.ration(wanted, allowed):
            self.ghosts.fit(len(self.rows) + len(admitted))
        for id_ in admitted:
            before = self.ghosts.recall(id_)
            self.totals.update(returns=len(before))
            score = wanted[id_] * (self.table.policy != "score") + [0, *before][-1] * (
                self.table.policy == "blend"
            )
            self.rows[id_] = self.new_row(id_, score)

    def insert(self, weights_by_id, allowed):
        admitted = self.ration({id_: 0 for id_ in weights_by_id if id_ not in self.rows}, allowed)
        for id_ in weights_by_id.keys() & {*self.rows, *admitted}:
            new = self.new_row(id_, self.table.policy != "score")
            row = self.rows.setdefault(id_, new)  # A row that is replaced still gets its gradients in flight.
            row.weights, row.state, row.score, row.seen = weights_by_id[id_], new.state, new.score, self.step
        self.ghosts.fit(len(self.rows), may_shrink=False)
        if self.marks and self.marks[-1][0] == self.step:
            self.marks[-1] = self.step - 1, self.marks[-1][1]

    def worth(self, row):
        age = F32(self.step - row.seen)
        match self.table.policy:
            case "blend":
                return np.sqrt(F32(1) + min(row.score, F32(32))) / (age + F32(8))
            case "lru" | "ttl":
                return -age
            case "l2":
                return (row.weights**2).sum()
        return row.score

    def unpinned(self):
        return [id_ for id_ in self.rows if id_ not in self.table.pinned]

    def evict(self, keep):
        ranked = sorted(self.unpinned(), key=lambda id_: (self.worth(self.rows[id_]), id_))
        victims = ranked[: max(0, len(self.rows) - keep) * self.table.evictable]
        self.remove(victims)
        return len(victims)

    def remove(self, ids):
        if gone := [(id_, self.rows.pop(id_)) for id_ in ids]:
            self.ghosts.fit(len(self.rows))
            self.ghosts.remember(gone)
            self.ages += [self.step - row.seen for _, row in gone]

    def update(self):
        dim = self.table.dim
        for row in self.rows.values():
            if not row.terms:
                continue
            gradient, row.terms, state = sum(row.terms), [], row.state
            if self.optimizer == "adam":
                state[-1] += 1
                state[:dim] += 0.1 * (gradient - state[:dim])
                state[dim:-1] += 0.001 * (gradient**2 - state[dim:-1])
                mean, square = state[:dim] / (1 - 0.9 ** state[-1]), state[dim:-1] / (1 - 0.999 ** state[-1])
                gradient = mean / (np.sqrt(square) + 1e-8)
            elif self.optimizer != "sgd":
                state += gradient**2 if self.optimizer == "adagrad" else (gradient**2).mean()
                gradient = gradient / (np.sqrt(state) + 1e-8)
            row.weights = row.weights - self.lr * gradient

    def stats(self):
        buckets = np.bincount(np.searchsorted(AGE_BOUNDS, self.ages), minlength=len(AGE_BOUNDS) + 1)
        return TableStats(**self.totals, age_buckets=tuple(buckets.tolist()), age_sum=sum(self.ages))
