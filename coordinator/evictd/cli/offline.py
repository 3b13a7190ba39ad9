"""`evictd check` and `evictd explain`: the rule on a config, with no job running."""

import unicodedata
from collections.abc import Mapping
from pathlib import Path

import click
from rich.table import Table

from evictd.cli.output import console, grid, json_option, print_json
from evictd.config import Config, describe_reserve, load_config, offline_tables
from evictd.config_file import read_toml
from evictd.planned_job import read_planned_job
from evictd_core.errors import InputError, printable
from evictd_core.rule import Floor, Rule, TableRule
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
    ids = dict.fromkeys(rule.tables, 0)
    warnings = _doubts(config, read_toml(path).values.get("memory_target"), rule)
    if as_json:
        print_json(_document(config, rule, ids) | {"warnings": warnings})
        return
    screen = console()
    screen.print(printable(f"{path} is valid{', but see below' * bool(warnings)}. {_headline(config)}"))
    if config.memory_target == "auto":
        screen.print(describe_reserve(config.checkpoint_copies))
    if rule.tables:
        screen.print("", _shares_table(rule, ids, None))
    else:
        screen.print("It lists no tables; the workers will declare them.")
    for warning in warnings:
        screen.print(printable(f"Warning: {warning}"), style="yellow")


@click.command()
@_config_argument
@click.option(
    "--count", "counts", metavar="TABLE=N", multiple=True, help="The IDs in a table. Others count as 0."
)
@json_option
def explain(path: Path, counts: tuple[str, ...], as_json: bool) -> None:
    """Show what the rule decides for given ID counts.

    \b
    Example:
      evictd explain evictd.toml --count table0=100 --count table1=450
    """
    config = load_config(path)
    rule = _rule(config, path)
    if not rule.tables:
        raise InputError(f"{path}: lists no tables; add a section such as [tables.user]")
    ids = dict.fromkeys(rule.tables, 0) | _parse_counts(counts, rule)
    verdicts = {verdict.tbe: verdict for verdict in rule.decide(ids)}
    evict = {name: keep for verdict in verdicts.values() for name, keep in verdict.keep.items()}
    if as_json:
        fired = {
            tbe: {"reasons": verdict.reasons, "cause": verdict.cause} for tbe, verdict in verdicts.items()
        }
        print_json(_document(config, rule, ids) | {"counts": ids, "evict": evict, "fired": fired})
        return
    screen = console()
    screen.print(_headline(config), "", _shares_table(rule, ids, evict), "", sep="\n")
    if rule.exhausted(ids):
        screen.print(
            "Tables that are not evictable leave nothing of the target: no new ID would be admitted."
        )
        return
    shares = rule.shares(ids)
    for name, floor in rule.at_floor(ids).items():
        screen.print(printable(f"{name} is at its floor: {_FLOORS[floor]}"))
    for tbe, tables in rule.tbes.items():
        if verdict := verdicts.get(tbe):
            screen.print(printable(f"{tbe} fires ({', '.join(verdict.reasons)}): {verdict.cause}"))
        else:
            screen.print(printable(f"{tbe} does not fire: {_room(rule, tables, ids, shares)}"))


def _rule(config: Config, path: Path) -> Rule:
    tables = offline_tables(config, path)
    target = None if config.memory_target == "auto" else config.memory_target
    start = {table.name: table.trigger_count or 1 for table in tables} if config.split == "adaptive" else None
    return Rule(tables, target, victims=config.victims, weights=start)


def _doubts(config: Config, written_target: object, rule: Rule) -> list[str]:
    target = config.memory_target
    if target != "auto" and target < 2**20 and not str(written_target).strip()[-1].isalpha():
        return [
            f"memory_target has no unit, so it is {target:,} bytes. If you meant more, write it as in "
            f'"{target}GiB". A daemon holds back a target under 1% of what the tables hold.'
        ]
    floors = rule.at_floor(dict.fromkeys(rule.tables, 0))
    return [f"table {name!r} is at its floor: {_FLOORS[floor]}." for name, floor in floors.items()]


def _parse_counts(counts: tuple[str, ...], rule: Rule) -> dict[str, int]:
    ids = {}
    for text in counts:
        name, equals, number = text.rpartition("=")
        name = unicodedata.normalize("NFC", name)
        try:
            if not equals:
                raise InputError("write TABLE=N, such as user=200000")
            if name not in rule.tables:
                raise InputError(f"the config has no such table; it has {', '.join(list(rule.tables)[:20])}")
            if name in ids:
                raise InputError("that table is given twice")
            ids[name] = parse_count(number, minimum=0)
        except InputError as error:
            raise InputError(f"--count {text}: {error}") from None
    return ids


def _headline(config: Config) -> str:
    if config.memory_target == "auto":
        return "The target is automatic, so only ID counts are judged here; `evictd plan` shows the shares."
    ceiling = config.ceiling_for(config.memory_target)
    line = f"Target {format_size(config.memory_target)}, ceiling {format_size(ceiling)}."
    if config.scope == "rank":
        line += " Judged as one rank that has the whole target."
    return line + (" Adaptive shares start as shown." if config.split == "adaptive" else "")


def _document(config: Config, rule: Rule, ids: Mapping[str, int]) -> dict[str, object]:
    target, shares = rule.memory_target, rule.shares(ids)
    return {
        "memory_target": target,
        "ceiling": target and config.ceiling_for(target),
        "shares": shares if target else {},
        "keep_limits": {
            t.name: rule.keep_limit(t, shares[t.name]) for t in rule.tables.values() if t.evictable
        },
    }


def _shares_table(rule: Rule, ids: Mapping[str, int], evict: Mapping[str, int] | None) -> Table:
    shares = rule.shares(ids)
    rows = []
    for table in sorted(rule.tables.values(), key=lambda table: table.tbe):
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
