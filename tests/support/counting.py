"""A store that holds counts and no rows, for tests of everything above the tables."""

from collections import Counter

from evictd_core.tables import TableSpec, TableStats


def spec(name, trigger_count=None, row_bytes=100, **others):
    return TableSpec(name=name, trigger_count=trigger_count, row_bytes=row_bytes, **others)


class CountingStore:
    def __init__(self, name, specs, ids=None):
        self.name, self.specs = name, list(specs)
        self.ids = {spec.name: 0 for spec in self.specs} | (ids or {})
        self.wanted = dict.fromkeys(self.ids, 0)
        self.turned_away = dict.fromkeys(self.ids, 0)
        self.pinned = dict.fromkeys(self.ids, 0)
        self.evictions = []
        self.gate = None

    @property
    def nbytes(self):
        return sum(spec.fixed_bytes + self.ids[spec.name] * spec.row_bytes for spec in self.specs)

    def add(self, wanted):
        admitted = self.gate.admit(wanted) if self.gate else wanted
        for name, count in wanted.items():
            self.ids[name] += admitted[name]
            self.wanted[name] += count
            self.turned_away[name] += count - admitted[name]

    def table_specs(self):
        return self.specs

    def counts(self):
        return self.ids

    def evict(self, keep):
        self.evictions.append(dict(keep))
        for name, limit in keep.items():
            self.ids[name] = min(self.ids[name], max(limit, self.pinned[name]))

    def set_gate(self, gate):
        self.gate = gate

    def stats(self):
        return {
            n: TableStats(lookups=c, misses=c, turned_away=self.turned_away[n])
            for n, c in self.wanted.items()
        }


class TrackingStore(CountingStore):
    """Says of each stretch of training whatever the test has put in `curves` and `scores`."""

    def __init__(self, name, specs, curves=(), ids=None):
        super().__init__(name, specs, ids)
        self.curves, self.scores = dict(curves), {}

    def miss_curves(self):
        return dict(self.curves)

    def score_quantiles(self):
        return self.scores


class SwappingStore(TrackingStore):
    """Gives up to a third of a table's rows for the IDs that the gate refused, if it was steered to."""

    swapping = ()

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.swapped = Counter()

    def add(self, wanted):
        ids, refused = dict(self.ids), dict(self.turned_away)
        super().add(wanted)
        for name in wanted.keys() & self.swapping:
            count = min(self.turned_away[name] - refused[name], ids[name] // 3 + 1, ids[name])
            self.swapped[name] += count
            self.turned_away[name] -= count

    def steer(self, steering):
        self.swapping = steering.swapping

    def take_swapped(self):
        swapped, self.swapped = +self.swapped, Counter()
        return swapped


class CopyingStore(TrackingStore):
    """Counts the copies that a test says it has handed out."""

    alive = made = 0

    def copy(self):
        self.alive += self.nbytes
        self.made += self.nbytes
        return self.nbytes

    def copy_bytes(self):
        return self.alive

    def copied_bytes(self):
        return self.made
