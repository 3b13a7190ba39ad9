"""`evictd check` and `evictd explain`: the rule on a config, with no job running."""

import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path

import click
from rich.table import Table

from evictd.cli.output import console, grid, json_option, print_json
from evictd.config import Config, describe_reserve, load_config, offline_tables
from evictd.config_file import read_toml
from evictd.offline_disk import disk_doubts, disk_rule, index_of, rows_at_shares
from evictd.planned_job import read_planned_job
from evictd_core.errors import InputError, printable
from evictd_core.rule import Floor, Reason, Rule, TableRule
from evictd_core.spill import spilled_name
from evictd_core.units import format_size, parse_count

_FLOORS = {
    Floor.UNEVICTABLE_TABLES: "tables that are not evictable leave under a tenth of the target",
    Floor.FIXED_BYTES: "its fixed bytes leave its rows little or nothing of its share",
}
_config_argument = click.argument("path", metavar="CONFIG", type=click.Path(path_type=Path))


@click.command()
@_config_argument
@json_option
def check(path: Path, as_json: bool) -> None:
    """Validate a config, and print the shares."""
    config = load_config(path)
    if "hosts" in read_toml(path).values:
        read_planned_job(path)
    rule = _rule(config, path)
    on_disk = disk_rule(config, rule, path)
    ids, spilled = dict.fromkeys(rule.tables, 0), dict.fromkeys(on_disk.tables, 0)
    written = read_toml(path).values
    warnings = [
        *_doubts(config, written.get("memory_target"), rule),
        *_disk_doubts(config, written.get("disk_target"), rule, on_disk),
    ]
    if as_json:
        print_json(_document(config, rule, ids) | _disk_document(on_disk, spilled) | {"warnings": warnings})
        return
    screen = console()
    screen.print(printable(f"{path} is valid{', but see below' * bool(warnings)}. {_headline(config)}"))
    if config.memory_target == "auto":
        screen.print(describe_reserve(config.checkpoint_copies))
    if rule.tables:
        screen.print("", _shares_table(config, rule, ids, None))
    else:
        screen.print("It lists no tables; the workers will declare them.")
    if on_disk.tables:
        screen.print("", "On disk:", _shares_table(config, on_disk, spilled, None), sep="\n")
    for warning in warnings:
        screen.print(printable(f"Warning: {warning}"), style="yellow")


@click.command()
@_config_argument
@click.option(
    "--count", "counts", metavar="TABLE=N", multiple=True, help="The IDs in a table. Others count as 0."
)
@click.option("--spilled", metavar="TABLE=N", multiple=True, help="The IDs that a table has on disk.")
@json_option
def explain(path: Path, counts: tuple[str, ...], spilled: tuple[str, ...], as_json: bool) -> None:
    """Show what the rule decides for given ID counts.

    \b
    Example:
      evictd explain evictd.toml --count table0=100 --count table1=450
    """
    config = load_config(path)
    rule = _rule(config, path)
    if not rule.tables:
        raise InputError(f"{path}: lists no tables; add a section such as [tables.user]")
    on_disk = disk_rule(config, rule, path)
    in_memory = _parse_counts("--count", counts, list(config.tables), "table")
    disk_ids = _parse_counts("--spilled", spilled, list(on_disk.tables), "table with spill = true")
    ids = in_memory | {spilled_name(name): count for name, count in disk_ids.items()}
    drop = {name: keep for verdict in on_disk.decide(disk_ids) for name, keep in verdict.keep.items()}
    verdicts = {verdict.tbe: verdict for verdict in rule.decide(ids)}
    evict = {name: keep for verdict in verdicts.values() for name, keep in verdict.keep.items()}
    if as_json:
        fired = {
            tbe: {"reasons": verdict.reasons, "cause": verdict.cause} for tbe, verdict in verdicts.items()
        }
        document = _document(config, rule, ids) | {"counts": in_memory, "evict": evict, "fired": fired}
        print_json(document | _disk_document(on_disk, disk_ids, counts=disk_ids, drop=drop))
        return
    screen = console()
    screen.print(_headline(config), "", _shares_table(config, rule, ids, evict), "", sep="\n")
    for line in _findings(rule, ids, spills=bool(on_disk.tables)):
        screen.print(printable(line))
    if on_disk.tables:
        index = sum(rule.tables[name].bytes(ids[name]) for name in map(spilled_name, on_disk.tables))
        heading = f"On disk, with an index that takes {format_size(index)} off the memory target:"
        screen.print("", heading, _shares_table(config, on_disk, disk_ids, drop), "", sep="\n")
        for line in _disk_findings(on_disk, disk_ids):
            screen.print(printable(line))


def _findings(rule: Rule, ids: Mapping[str, int], *, spills: bool) -> Iterator[str]:
    takers = "the index of spilled rows and any " * spills + "tables that are not evictable"
    if rule.exhausted(ids):
        outcome = "memory would not grow" if spills else "no new ID would be admitted"
        yield f"{takers.capitalize()} leave nothing of the target: {outcome}."
        return
    shares, verdicts = rule.shares(ids), {verdict.tbe: verdict for verdict in rule.decide(ids)}
    floors = _FLOORS | {Floor.UNEVICTABLE_TABLES: f"{takers} leave under a tenth of the target"}
    for name, floor in rule.at_floor(ids).items():
        yield f"{name} is at its floor: {floors[floor]}"
    for tbe, tables in rule.tbes.items():
        if verdict := verdicts.get(tbe):
            yield f"{tbe} fires ({', '.join(verdict.reasons)}): {verdict.cause}"
        else:
            yield f"{tbe} does not fire: {_room(rule, tables, ids, shares)}"


def _disk_findings(on_disk: Rule, ids: Mapping[str, int]) -> Iterator[str]:
    if on_disk.memory_target is None:
        yield "There is no disk_target, so no row is dropped while the disks have room."
        return
    shares, verdicts = on_disk.shares(ids), {verdict.tbe: verdict for verdict in on_disk.decide(ids)}
    for tbe, tables in on_disk.tbes.items():
        if verdict := verdicts.get(tbe):
            yield f"{tbe} fires ({Reason.DISK}): {verdict.cause}"
        else:
            yield f"{tbe} does not fire: {_room(on_disk, tables, ids, shares)}"


def _rule(config: Config, path: Path) -> Rule:
    tables = offline_tables(config, path)
    tables += [index_of(name, shards=table.shards) for name, table in config.tables.items() if table.spill]
    target = None if config.memory_target == "auto" else config.memory_target
    start = {table.name: table.trigger_count or 1 for table in tables} if config.split == "adaptive" else None
    return Rule(tables, target, victims=config.victims, weights=start, tight=config.tight)


def _doubts(config: Config, written_target: object, rule: Rule) -> list[str]:
    target = config.memory_target
    if target != "auto" and target < 2**20 and not str(written_target).strip()[-1].isalpha():
        return [
            f"memory_target has no unit, so it is {target:,} bytes. If you meant more, write it as in "
            f'"{target}GiB". A daemon holds back a target under 1% of what the tables hold.'
        ]
    floors = rule.at_floor(dict.fromkeys(rule.tables, 0))
    return [f"table {name!r} is at its floor: {_FLOORS[floor]}." for name, floor in floors.items()]


def _disk_doubts(config: Config, written_target: object, rule: Rule, on_disk: Rule) -> list[str]:
    target = config.disk_target
    if target and target < 2**20 and not str(written_target).strip()[-1].isalpha():
        return [
            f"disk_target has no unit, so it is {target:,} bytes. If you meant more, write it as in "
            f'"{target}GiB". A daemon holds back a disk_target under 1% of the spilled rows.'
        ]
    index = {
        name: rule.tables[spilled_name(name)].bytes(rows) for name, rows in rows_at_shares(on_disk).items()
    }
    return list(disk_doubts(on_disk, index, rule.memory_target))


def _parse_counts(flag: str, counts: tuple[str, ...], names: list[str], kind: str) -> dict[str, int]:
    ids = {}
    for text in counts:
        name, equals, number = text.rpartition("=")
        name = unicodedata.normalize("NFC", name)
        try:
            if not equals:
                raise InputError("write TABLE=N, such as user=200000")
            if name not in names:
                raise InputError(f"the config has no such {kind}; it has {', '.join(names[:20]) or 'none'}")
            if name in ids:
                raise InputError("that table is given twice")
            ids[name] = parse_count(number, minimum=0)
        except InputError as error:
            raise InputError(f"{flag} {text}: {error}") from None
    return dict.fromkeys(names, 0) | ids


def _headline(config: Config) -> str:
    disk = f" Disk target {format_size(config.disk_target)}." if config.disk_target else ""
    if config.memory_target == "auto":
        return (
            "The target is automatic, so only ID counts are judged here; `evictd plan` shows the shares."
            + disk
        )
    ceiling = config.ceiling_for(config.memory_target)
    line = f"Target {format_size(config.memory_target)}, ceiling {format_size(ceiling)}.{disk}"
    if config.scope == "rank":
        line += " Judged as one rank that has the whole target."
    return line + (" Adaptive shares start as shown." if config.split == "adaptive" else "")


def _document(config: Config, rule: Rule, ids: Mapping[str, int]) -> dict[str, object]:
    target, shares = rule.memory_target, rule.shares(ids)
    return {
        "memory_target": target,
        "ceiling": target and config.ceiling_for(target),
        "shares": {name: shares[name] for name in config.tables} if target else {},
        "keep_limits": {
            t.name: rule.keep_limit(t, shares[t.name]) for t in rule.tables.values() if t.evictable
        },
    }


def _disk_document(on_disk: Rule, ids: Mapping[str, int], **more: object) -> dict[str, object]:
    target, shares = on_disk.memory_target, on_disk.shares(ids)
    if not (target or on_disk.tables):
        return {}
    limits = {name: on_disk.keep_limit(table, shares[name]) for name, table in on_disk.tables.items()}
    return {"disk": {"target": target, "shares": shares if target else {}, "keep_limits": limits} | more}


def _shares_table(
    config: Config, rule: Rule, ids: Mapping[str, int], evict: Mapping[str, int] | None
) -> Table:
    shares = rule.shares(ids)
    rows = []
    for table in sorted((t for t in rule.tables.values() if t.name in config.tables), key=lambda t: t.tbe):
        name = table.name
        limit = rule.keep_limit(table, shares[name]) if table.evictable else None
        share = format_size(shares[name]) if rule.memory_target else "-"
        row = [table.tbe, name, share if table.evictable else "not evictable"]
        row += ["-" if count is None else f"{count:,}" for count in (table.trigger_count, limit)]
        if evict is not None:
            size = format_size(table.bytes(ids[name])) if table.row_bytes else "-"
            row += [f"{ids[name]:,}", size, f"keeps {evict[name]:,}" if name in evict else "untouched"]
        rows.append(row)
    headers = ["TBE", "table", "share", "trigger", "keep limit"] + (
        [] if evict is None else ["IDs", "bytes", "result"]
    )
    return grid(headers, rows, names=2)


def _room(rule: Rule, tables: list[TableRule], ids: Mapping[str, int], shares: Mapping[str, int]) -> str:
    parts = []
    if rule.trigger_counts:
        trigger = sum(rule.trigger_counts[table.name] for table in tables)
        parts.append(f"{sum(ids[table.name] for table in tables):,} IDs <= trigger {trigger:,}")
    if rule.memory_target and all(table.row_bytes for table in tables):
        size, share = sum(t.bytes(ids[t.name]) for t in tables), sum(shares[t.name] for t in tables)
        parts.append(f"{format_size(size)} <= share {format_size(share)}")
    return "; ".join(parts) or "it has no trigger counts, and not every table has row_bytes"
