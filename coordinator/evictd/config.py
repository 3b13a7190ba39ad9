"""The settings. Flags override the environment, which overrides the file."""

import contextlib
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from evictd.config_file import Parser, Section, one_of, parse_fraction, parse_switch, parse_text, read_toml
from evictd_core.errors import InputError
from evictd_core.footprint import DEFAULT_RESERVED
from evictd_core.rule import TableRule, Victims, check_trigger_counts
from evictd_core.tables import check_name
from evictd_core.units import LARGEST, format_size, parse_count, parse_duration, parse_size
from evictd_proto import DEFAULT_ADDRESS

FORMAT_VERSION = 4


@dataclass(frozen=True, kw_only=True)
class TableConfig:
    """What the file says of one table. The first two groups override the workers; the last is for offline commands."""

    trigger_count: int | None = None
    keep_count: int | None = None
    counts_per_rank: bool = False

    importance: float = 1.0
    min_share: int | None = None
    max_share: int | None = None

    tbe: str | None = None
    row_bytes: int = 0
    fixed_bytes: int = 0
    shards: int = 1
    evictable: bool = True
    spill: bool = False
    disk_row_bytes: int = 0


@dataclass(frozen=True, kw_only=True)
class Config:
    memory_target: int | Literal["auto"]
    ceiling: int | None = None
    disk_target: int | None = None
    scope: Literal["job", "rank"] = "job"
    victims: Victims = "over_trigger"
    split: Literal["thresholds", "adaptive"] = "thresholds"
    objective: Literal["misses", "loss"] = "misses"
    tight: bool = False
    every_steps: int = 0
    cooldown: float = 0.0
    reserved: float = DEFAULT_RESERVED
    checkpoint_copies: int = 0
    min_free: float = 0.05
    pressure_grace: float = 5.0
    pressure_floor: float = 0.5
    observe: bool = False
    job: str | None = None
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    tables: Mapping[str, TableConfig] = field(default_factory=dict)

    listen: str = DEFAULT_ADDRESS
    metrics_listen: str = "127.0.0.1:9451"
    insecure: bool = False
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_client_ca: str | None = None
    token_file: str | None = None
    operator_token_file: str | None = None
    state_file: str | None = None
    log_format: Literal["auto", "json", "text"] = "auto"

    def table(self, name: str) -> TableConfig | None:
        return self.tables.get(unicodedata.normalize("NFC", name))

    def ceiling_for(self, target: int) -> int:
        """The hard line for a target. An overridden target keeps the configured ratio."""
        if self.ceiling is None or self.memory_target == "auto":
            return target * (101 if self.tight else 110) // 100
        return target * self.ceiling // self.memory_target


def _parse_target(value: object) -> int | str:
    return "auto" if str(value).strip().lower() == "auto" else parse_size(value)


def _parse_name(kind: str, value: object) -> str:
    check_name(kind, name := parse_text(value))
    return name


def _parse_address(value: object) -> str:
    if not (address := parse_text(value)).isprintable():
        raise InputError(f"{address!r} is not an address; it has a character that cannot be printed")
    return address


def _parse_path(value: object) -> str:
    if "\0" in (path := parse_text(value)):
        raise InputError(f"{path!r} is not a path; it has a NUL character")
    return path


def _parse_copies(value: object) -> int:
    """More would be a slip, and would take most of an automatic target."""
    with contextlib.suppress(InputError):
        if (copies := parse_count(value, minimum=0)) <= 3:
            return copies
    raise InputError(f"{value!r} is not allowed; write 0, 1, 2 or 3")


def describe_reserve(copies: int) -> str:
    """What `checkpoint_copies` comes to, for whoever sizes a job."""
    if not copies:
        return "No room is reserved for a state_dict(); checkpoint_copies = 1 reserves it."
    return f"Room is reserved for {copies} checkpoint {'copy' if copies == 1 else 'copies'} of the dynamic tables."


RESTART_KEYS: dict[str, Parser[Any]] = {
    "listen": _parse_address,
    "metrics_listen": _parse_address,
    "insecure": parse_switch,
    "tls_cert": _parse_path,
    "tls_key": _parse_path,
    "tls_client_ca": _parse_path,
    "token_file": _parse_path,
    "operator_token_file": _parse_path,
    "state_file": _parse_path,
    "log_format": one_of("auto", "json", "text"),
    "observe": parse_switch,
    "job": partial(_parse_name, "job"),
}
"""Settings that a running daemon cannot change."""
KEYS: dict[str, Parser[Any]] = {
    "memory_target": _parse_target,
    "ceiling": parse_size,
    "disk_target": parse_size,
    "scope": one_of("job", "rank"),
    "victims": one_of("over_trigger", "over_keep"),
    "split": one_of("thresholds", "adaptive"),
    "objective": one_of("misses", "loss"),
    "tight": parse_switch,
    "every_steps": partial(parse_count, minimum=0),
    "cooldown": parse_duration,
    "reserved": parse_fraction,
    "checkpoint_copies": _parse_copies,
    "min_free": parse_fraction,
    "pressure_grace": parse_duration,
    "pressure_floor": parse_fraction,
    "log_level": one_of("debug", "info", "warning", "error"),
    **RESTART_KEYS,
}
_PATH_KEYS = ("tls_cert", "tls_key", "tls_client_ca", "token_file", "operator_token_file", "state_file")


def _parse_importance(value: object) -> float:
    with contextlib.suppress(ValueError):
        if 1e-6 <= float(str(value)) <= 1e6:
            return float(str(value))
    raise InputError(f"{value!r} is not allowed; write a number from 0.000001 to 1000000, such as 2.5")


_TABLE_PARSERS: dict[str, Parser[Any]] = {
    "importance": _parse_importance,
    "min_share": parse_size,
    "max_share": parse_size,
    "tbe": partial(_parse_name, "TBE"),
    "row_bytes": parse_size,
    "fixed_bytes": partial(parse_size, minimum=0),
    "shards": parse_count,
    "evictable": parse_switch,
    "spill": parse_switch,
    "disk_row_bytes": parse_size,
}
_COUNT_KEYS = ("trigger_count", "keep_count")
_PER_RANK_COUNT_KEYS = ("training_id_eviction_trigger_count", "training_id_keep_count")
_PLAN_TABLE_KEYS = (
    *("sharding", "ranks", "dim", "rows", "kernel", "distinct_ids"),
    *("optimizer", "dtype", "pooling_factor", "cache_load_factor"),
)
TABLE_KEYS = (*_COUNT_KEYS, *_TABLE_PARSERS, *_PER_RANK_COUNT_KEYS, *_PLAN_TABLE_KEYS)


def load_config(
    path: str | Path | None,
    flags: Mapping[str, object] | None = None,
    environment: Mapping[str, str] | None = None,
) -> Config:
    """Settings from all three sources. `flags` is keyed like the file, and None means not given."""
    settings = _read_file(read_toml(path)) if path is not None else {}
    sources = dict.fromkeys(settings, f"{path}: ")
    for key, parse in KEYS.items():
        variable = f"EVICTD_{key.upper()}"
        given = (
            (variable, (environment or {}).get(variable) or None),
            (f"--{key.replace('_', '-')}", (flags or {}).get(key)),
        )
        for source, value in given:
            if value is not None:
                try:
                    settings[key], sources[key] = parse(value), ""
                except InputError as error:
                    raise InputError(f"{source}: {error}") from None
    if "memory_target" not in settings:
        if path is None:
            raise InputError("no memory target; give --memory-target, such as 10GiB, or a --config file")
        raise InputError(f'{path}: memory_target: is missing; add a line such as memory_target = "10GiB"')
    config = Config(**settings)
    if problem := _ceiling_problem(config):
        raise InputError(f"{sources['ceiling']}ceiling: {problem}")
    floors = sum(table.min_share or 0 for table in config.tables.values())
    if config.memory_target != "auto" and floors > config.memory_target:
        sizes = format_size(floors), format_size(config.memory_target)
        raise InputError(
            "{}: min_share: the tables' floors sum to {}, more than memory_target, {}".format(path, *sizes)
        )
    return config


def _ceiling_problem(config: Config) -> str | None:
    if config.ceiling is None:
        return None
    if config.memory_target == "auto":
        return 'cannot be set with memory_target = "auto", where it follows the target'
    if config.ceiling <= config.memory_target:
        return (
            f"{format_size(config.ceiling)} must be more than memory_target, {format_size(config.memory_target)}; "
            f"leave it out for {1.01 if config.tight else 1.1} times the target"
        )
    return None


def _read_file(root: Section) -> dict[str, Any]:
    if (version := root.get("version", parse_count) or 1) > FORMAT_VERSION:
        raise root.error("version", f"{version} needs a newer evictd; this one reads up to {FORMAT_VERSION}")
    root.allow_only([*KEYS, "version", "tables", "hosts", "model"])
    settings: dict[str, Any] = {
        key: root.get(key, parse) for key, parse in KEYS.items() if key in root.values
    }
    for key in settings.keys() & _PATH_KEYS:
        settings[key] = str(Path(root.file).parent / settings[key])
    # A table of a fixed number of rows is static: only `plan` has a use for it.
    dynamic = {
        name: section for name, section in table_sections(root).items() if "rows" not in section.values
    }
    return settings | {"tables": {name: _read_table(section) for name, section in dynamic.items()}}


def table_sections(root: Section) -> dict[str, Section]:
    """The [tables.NAME] sections. Editors differ in how they store accents, so names are normalised."""
    tables = root.section("tables")
    sections = {}
    for name, section in tables.named_sections().items():
        try:
            check_name("table", name)
        except InputError as error:
            raise tables.error(name[:40], str(error)) from None
        section.allow_only(TABLE_KEYS)
        if (normal := unicodedata.normalize("NFC", name)) in sections:
            raise tables.error(name, "is given twice")
        sections[normal] = section
    return sections


def _read_table(section: Section) -> TableConfig:
    per_rank = [key for key in _PER_RANK_COUNT_KEYS if key in section.values]
    if per_rank and section.values.keys() & _COUNT_KEYS:
        raise section.error(
            per_rank[0], "is for each rank and cannot be mixed with trigger_count or keep_count"
        )
    trigger_key, keep_key = _PER_RANK_COUNT_KEYS if per_rank else _COUNT_KEYS
    trigger, keep = section.get(trigger_key, parse_count), section.get(keep_key, parse_count)
    if trigger and keep and keep > trigger:
        raise section.error(keep_key, f"{keep:,} is above {trigger_key}; allowed: 1 to {trigger:,}")
    others: dict[str, Any] = {
        key: section.get(key, parse) for key, parse in _TABLE_PARSERS.items() if key in section.values
    }
    if others.get("min_share", 0) > others.get("max_share", LARGEST):
        raise section.error(
            "min_share", f"is above max_share; allowed: up to {format_size(others['max_share'])}"
        )
    for key in ("disk_row_bytes", "distinct_ids"):
        if key in section.values and "spill" not in others:
            raise section.error(key, "is for a table that spills; add spill = true")
    return TableConfig(trigger_count=trigger, keep_count=keep, counts_per_rank=bool(per_rank), **others)


def offline_tables(config: Config, path: str | Path) -> list[TableRule]:
    """The tables as the file alone describes them. One without a `tbe` is a TBE by itself."""
    rules = []
    for name, table in config.tables.items():
        if table.keep_count and not table.trigger_count:
            raise InputError(f"{path}: tables.{name}: has a keep count but no trigger count")
        factor = table.shards if table.counts_per_rank and config.scope == "job" else 1
        rules.append(
            TableRule(
                name=name,
                tbe=table.tbe or name,
                trigger_count=table.trigger_count and table.trigger_count * factor,
                keep_count=table.keep_count and table.keep_count * factor,
                row_bytes=table.row_bytes,
                fixed_bytes=table.fixed_bytes,
                evictable=table.evictable,
            )
        )
    try:
        check_trigger_counts(rules)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return rules
