"""What the settings come to for this job: its target, its ceiling and its rule, and whether they may be applied."""

from collections.abc import Mapping

from evictd.config import Config
from evictd.job.catalog import BlockSize, Catalog
from evictd.job.guards import table_slip, target_slip
from evictd.job.journal import Journal
from evictd.job.roster import Roster, Worker
from evictd.job.shards import Shards
from evictd_core.rule import FLOOR_DIVISOR, Floor, Rule, TableRule
from evictd_core.units import format_size
from evictd_proto.v1 import operator_pb2 as operator

Scope = Worker | None
"""What is judged as one: a single rank, or None for the whole job."""
SPILLED_INDEX = "spilled_index"


class Budget:
    def __init__(
        self, config: Config, roster: Roster, catalog: Catalog, shards: Shards, journal: Journal
    ) -> None:
        self._roster, self._catalog, self._shards, self._journal = roster, catalog, shards, journal
        self.config, self.overrides = config, operator.Overrides()
        self.target = self.ceiling = 0
        self.is_automatic = self.is_known = False
        """An automatic target is not known before every host is."""
        self.held_back = ""
        """Why the settings are not applied, if they would wipe the tables."""
        self.exhausted = False
        self.at_floor: dict[str, Floor] = {}
        self.index_bytes = self.unevictable_bytes = 0
        """What comes off the target before the split: for the index of spilled rows, and for whole tables."""
        self._forced_target: int | None = None
        self._weights: Mapping[str, int] | None = None
        self._rules: dict[bytes, Rule] = {}

    @property
    def halt(self) -> str:
        """Why no table may grow, or an empty text."""
        if self.held_back:
            return "the daemon's settings would wipe the tables, and are held back"
        return f"{self.reserved_for} take the whole target" if self.exhausted else ""

    @property
    def index_matters(self) -> bool:
        """Whether a smaller index would leave the tables noticeably more."""
        return FLOOR_DIVISOR * self.index_bytes > self.unevictable_bytes

    @property
    def reserved_for(self) -> str:
        """What takes its bytes off the target, as the plural subject of a sentence."""
        tables = "tables that are not evictable"
        if not self.index_matters:
            return tables
        return (
            f"the index of spilled rows and {tables}"
            if self.unevictable_bytes
            else "the indexes of spilled rows"
        )

    def floor_cause(self, floor: Floor) -> str:
        """To the rule, the index is one more table that is not evictable. But its cure is another."""
        is_index = floor is Floor.UNEVICTABLE_TABLES and self.index_bytes > self.unevictable_bytes
        return SPILLED_INDEX if is_index else floor.value

    def configure(self, config: Config, overrides: operator.Overrides, *, force: bool) -> None:
        """Follow it with `refresh`. `force` lets this one target past the guard, for this job."""
        self.config, self.overrides = config, overrides
        self.is_automatic = not overrides.memory_target and config.memory_target == "auto"
        if force or overrides.memory_target != self._forced_target:
            self._forced_target = overrides.memory_target if force else None

    def refresh(self, automatic_target: int) -> None:
        """Work out again what follows from the settings and from who is in the job."""
        target = self.overrides.memory_target or self.config.memory_target
        self.target = automatic_target if target == "auto" else target
        self.ceiling = self.overrides.ceiling or self.config.ceiling_for(self.target)
        self.is_known = target != "auto" or bool(self._roster.workers and not self._roster.missing)
        self.split_by(None)
        slip = "" if self.config.observe else self._slip()
        if slip and not self.held_back:
            self._journal.warn("settings_held_back", cause=slip)
        elif self.held_back and not slip:
            self._journal.info("settings_applied", memory_target=self.target)
        self.held_back = slip

    def split_by(self, weights: Mapping[str, int] | None) -> None:
        """Let these weights stand for the trigger counts."""
        self._weights, self._rules = weights, {}

    def look_again(self) -> None:
        """See what the tables that cannot shrink leave to the others."""
        rule, ids = self.rule(), self.totals()
        exhausted, at_floor = rule.exhausted(ids), {} if self.held_back else rule.at_floor(ids)
        if self._catalog.stand_ins:
            self._weigh_index(rule, ids)
        if exhausted and not self.exhausted:
            cause = f"{self.reserved_for} leave nothing of {format_size(self.target)}"
            self._journal.warn("target_exhausted", cause=cause)
        for floor in Floor:
            if new := [name for name, why in at_floor.items() if why is floor and name not in self.at_floor]:
                self._journal.warn("tables_at_floor", tables=new[:20], cause=self.floor_cause(floor))
        self.exhausted, self.at_floor = exhausted, at_floor

    def _weigh_index(self, rule: Rule, ids: Mapping[str, int]) -> None:
        sizes = {name: table.bytes(ids[name]) for name, table in rule.tables.items() if not table.evictable}
        self.index_bytes = sum(sizes.pop(table.name, 0) for table in self._catalog.stand_ins.values())
        self.unevictable_bytes = sum(sizes.values())

    def bytes_beyond_shares(self) -> int:
        """What tables with too many fixed bytes may hold over their shares, which the others cannot have."""
        if not (cramped := [name for name, why in self.at_floor.items() if why is Floor.FIXED_BYTES]):
            return 0
        rule, ids = self.rule(), self.totals()
        shares, rows = rule.shares(ids), rule.rows_in_shares(ids)
        return sum(max(0, rule.tables[n].bytes(rows[n]) - shares[n]) for n in cramped if n in rule.tables)

    def totals(self) -> dict[str, int]:
        return dict(zip(self._catalog.by_name, self._shards.totals.tolist(), strict=True))

    def scope_of(self, worker: Worker) -> Scope:
        return worker if self.config.scope == "rank" else None

    def rule(self, scope: Scope = None) -> Rule:
        key = scope.assignment.kind if scope else b""  # ranks with the same tables share a rule
        if key not in self._rules:
            self._rules[key] = self._build_rule(scope)
        return self._rules[key]

    def _build_rule(self, scope: Scope) -> Rule:
        config, target = self.config, self.target if self.is_known else None
        if scope:
            own = scope.assignment
            rules = [
                self._catalog.tables[column].rule(config, BlockSize(int(row), int(fixed)), whole=False)
                for column, row, fixed in zip(own.columns, own.row_bytes, own.fixed_bytes, strict=True)
            ]
            target = target and target // self._roster.world_size
        else:
            rules = self._whole_tables(config)
        return Rule(rules, target, victims=config.victims, weights=self._weights, tight=config.tight)

    def _whole_tables(self, config: Config) -> list[TableRule]:
        return [
            table.rule(config, BlockSize(table.size.row_bytes, table.size.fixed_bytes * count), whole=True)
            for table, count in zip(self._catalog.tables, self._shards.present.tolist(), strict=True)
            if count
        ]

    def table_slip(self, config: Config) -> str:
        """What is wrong with the sections on tables, in the config in force or in one that is to replace it."""
        ids = {name: self.in_all(count) for name, count in self.totals().items()}
        return table_slip(
            self._whole_tables, ids, self.target if self.is_known else None, config, self.config
        )

    def _slip(self) -> str:
        guarded = self.is_known and self.target != self._forced_target
        if guarded and (slip := target_slip(self.target, self.in_all(self._roster.held))):
            return slip
        return self.table_slip(self.config) if self.config.tables else ""

    def in_all(self, held: int) -> int:
        """Ranks call one by one, and each alone may look innocent. Take those not yet seen to be like the others."""
        seen = max(1, len(self._roster.workers))
        return held * (seen + self._roster.missing) // seen
