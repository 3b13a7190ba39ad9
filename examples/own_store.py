"""Two stores of your own under the agent: one that evicts, and one that only reports. Neither needs torch.

evictd serve --memory-target 1MiB &
python examples/own_store.py
"""

import random
import sys
import time
from collections import OrderedDict
from collections.abc import Iterable, Mapping

from evictd_worker import Agent, TableSpec
from evictd_worker.stores import Gate


class Countries:
    """The least that a store needs. Its bytes come off the target, and it gets no commands."""

    name = "context"

    def __init__(self) -> None:
        self.seen: set[int] = set()

    def table_specs(self) -> list[TableSpec]:
        return [TableSpec(name="country", row_bytes=64)]

    def counts(self) -> dict[str, int]:
        return {"country": len(self.seen)}


class Queries:
    """`evict` lets the coordinator shrink it, and `set_gate` holds it to the ceiling."""

    name = "search"

    def __init__(self) -> None:
        self.rows: OrderedDict[int, bytearray] = OrderedDict()
        self.gate: Gate | None = None
        self.evicted = 0

    def table_specs(self) -> list[TableSpec]:
        return [TableSpec(name="query", row_bytes=400)]  # the row, and Python's keeping of it

    def counts(self) -> dict[str, int]:
        return {"query": len(self.rows)}

    def evict(self, keep: Mapping[str, int]) -> None:
        while len(self.rows) > keep["query"]:
            self.rows.popitem(last=False)
            self.evicted += 1

    def set_gate(self, gate: Gate | None) -> None:
        self.gate = gate

    def look_up(self, ids: Iterable[int]) -> None:
        new = []
        for key in dict.fromkeys(ids):
            if key in self.rows:
                self.rows.move_to_end(key)
            else:
                new.append(key)
        room = self.gate.admit({"query": len(new)})["query"] if self.gate else len(new)
        self.rows.update((key, bytearray(256)) for key in new[:room])


def main() -> None:
    countries, queries = Countries(), Queries()
    with Agent([countries, queries], sys.argv[1] if len(sys.argv) > 1 else None) as agent:
        for _ in range(200):
            countries.seen.add(random.randrange(200))
            queries.look_up(random.randrange(100_000) for _ in range(50))
            time.sleep(0.005)  # the rest of a training step
            agent.step()
    print(f"{len(queries.rows):,} queries held, {queries.evicted:,} evicted")


if __name__ == "__main__":
    main()
