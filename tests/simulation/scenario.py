"""The job that a seed stands for."""

from dataclasses import dataclass, field, replace

from evictd.config import Config
from evictd_core.tables import Placement
from tests.support.counting import spec

TARGET = 1_000_000
TIGHT_SEEDS = range(500_000, 1_000_000)
FIRST_SPILLING_SEED = 1_000_000
"""In the jobs of this seed and of all later ones, tables spill."""


@dataclass
class Scenario:
    config: Config
    teams: list[tuple[int, ...]]
    """Ranks that hold copies step, die and restart together. Any other rank is a team of one."""
    specs: dict[int, dict[str, list]]
    """By rank, then by TBE."""
    hosts: dict[int, int]
    """By rank, the number of the memory limit that it lives under."""
    host_names: dict[int, str]
    host_bytes: int
    footprint: int
    vocabulary_rate: int
    """The most IDs that a step adds to a table that is not evictable."""
    spills: bool = field(default=False, repr=False)
    """Then `specs` has the stand-ins for spilled rows too."""

    @property
    def world_size(self):
        return len(self.specs)

    def tables(self, rank):
        return [spec for specs in self.specs[rank].values() for spec in specs]


def draw(rng):
    layout = rng.choice(["row_wise", "row_wise", "table_wise", "replicas", "mixed"])
    has_triggers = rng.random() < 0.7

    def trigger():
        return rng.choice([1500, 4000, 20_000]) if has_triggers else None

    triggers = [trigger() for _ in range(8)]
    if layout in ("replicas", "mixed"):
        pairs = rng.randint(1, 2)
        teams = [(2 * pair, 2 * pair + 1) for pair in range(pairs)]
        specs = {rank: _paired(rank, pairs, layout, triggers) for rank in range(2 * pairs)}
    else:
        teams = [(rank,) for rank in range(rng.randint(1, 4))]
        sketch = rng.choice([2000, 2000, 2000, 60_000])
        specs = {rank: _unpaired(rank, layout, triggers, sketch) for (rank,) in teams}
    config = Config(
        memory_target=TARGET,
        scope=rng.choice(["job", "job", "job", "rank"]),
        victims=rng.choice(["over_trigger", "over_keep"]),
        split=rng.choice(["thresholds", "thresholds", "adaptive"]),
        every_steps=rng.choice([0, 0, 0, 25]),
        cooldown=rng.choice([0, 0, 0, 2, 30]),
    )
    together = rng.choice([1, 2, 4])
    # Pods may have their node's name and limits of their own, or names of their own and no limit.
    naming = rng.choice([lambda rank: f"host{rank // together}", lambda _: "node", lambda rank: f"pod{rank}"])
    host_bytes = rng.choice([10, 10, 4, 1]) * TARGET
    return Scenario(
        config,
        teams,
        specs,
        hosts={rank: rank // together for rank in specs},
        host_names={rank: naming(rank) for rank in specs},
        host_bytes=host_bytes,
        footprint=int(host_bytes * rng.choice([0] * 8 + [0.75, 0.86])) // min(together, len(specs)),
        vocabulary_rate=rng.choice([5, 5, 5, 1500]),
    )


def with_spilling(scenario, rng):
    """The same job, in which the first table and most others spill."""
    from evictd_core.spill import spilled_spec  # the released code, which runs the other seeds too, has none

    names = sorted({spec.name for rank in scenario.specs for spec in scenario.tables(rank) if spec.evictable})
    spilling = {name for name in names if rng.random() < 0.7} | {scenario.tables(0)[0].name}
    specs = {
        rank: {
            tbe: [*own, *(spilled_spec(spec, spec.row_bytes - 32) for spec in own if spec.name in spilling)]
            for tbe, own in tbes.items()
        }
        for rank, tbes in scenario.specs.items()
    }
    disk_target = rng.choice([None, TARGET // 2, TARGET, 3 * TARGET])
    return replace(
        scenario, spills=True, specs=specs, config=replace(scenario.config, disk_target=disk_target)
    )


def _unpaired(rank, layout, triggers, sketch):
    if layout == "table_wise":
        return {"shared": [spec(f"own{rank}", triggers[rank], 64 + 32 * rank, placement=Placement())]}
    return {
        "first": [spec("user", triggers[0], 128), spec("item", triggers[1], 72, fixed_bytes=sketch)],
        "second": [spec("cross", triggers[2], 40), spec("vocabulary", None, 8, evictable=False)],
    }


def _paired(rank, pairs, layout, triggers):
    pair, side = divmod(rank, 2)
    among = {"shard": pair, "shards": pairs, "copy_ranks": (2 * pair, 2 * pair + 1)}
    tables = [
        spec(
            "user", triggers[0], 129, fixed_bytes=101, placement=Placement(replica=side, replicas=2, **among)
        ),
        spec("item", triggers[1], 73, placement=Placement(replica=side, replicas=2, **among)),
    ]
    if layout == "mixed":
        tables += [
            spec("wide", triggers[2], (48, 80)[side], placement=Placement(block=side, blocks=2, **among)),
            spec("cross", triggers[3], 40),
        ]
    return {"first": tables}
