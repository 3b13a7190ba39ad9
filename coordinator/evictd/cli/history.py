"""`evictd history`."""

from collections.abc import Iterator
from datetime import datetime

import click
from rich.text import Text

from evictd.cli.connecting import with_client
from evictd.cli.output import console, json_option, print_json
from evictd.client import Client, as_document
from evictd.job.journal import Drop
from evictd_core.errors import printable
from evictd_core.tables import check_name
from evictd_core.units import format_size
from evictd_proto.v1 import operator_pb2 as operator

_MOST_TABLES_SHOWN = 8


@click.command()
@click.option(
    "--limit", "-n", type=click.IntRange(0, 1000), default=20, show_default=True, help="How many; 0 for all."
)
@click.option("--table", default="", metavar="NAME", help="Only decisions that evict from this table.")
@click.option(
    "--unfolded", is_flag=True, help="List the latest routine evictions one by one, as --json does."
)
@json_option
@with_client
def history(client: Client, limit: int, table: str, unfolded: bool, as_json: bool) -> None:
    """List evictions, changes of shares, use of the disks, warnings and overrides.

    Routine evictions that are alike are folded into one entry an hour, which shows the last of them.
    "asked" goes by the counts that the decision saw. More is freed if the table grew before its next step.
    """
    if table:
        check_name("table", table)
    answer = client.call(
        operator.GetHistoryRequest(limit=limit, table=table, folded=not (unfolded or as_json))
    )
    entries = [(decision.time, describe(decision, table)) for decision in answer.decisions]
    entries += [(change.time, _describe_change(change)) for change in answer.share_changes]
    entries += [(period.time, describe_period(period, table)) for period in answer.disk_periods]
    entries += [(event.time, _describe_event(event)) for event in answer.events]
    if as_json:
        print_json(as_document(answer))
        return
    if newest := sorted(entries, key=lambda entry: entry[0])[-limit:]:
        console().print(*(line for _, lines in newest for line in lines), sep="\n")
    if not answer.decisions:
        click.echo(printable(f"No decisions on {table!r} yet." if table else "No decisions yet."))


def _when(time: float) -> str:
    return datetime.fromtimestamp(time).astimezone().strftime("%b %d %H:%M:%S %Z")


def _describe_event(event: operator.Event) -> Iterator[Text]:
    heading = printable(f"{_when(event.time)}  {event.name.replace('_', ' ')}")
    details = ", ".join(
        f"{key} {_detail(key, value)}" for key, value in sorted(event.details.items()) if value
    )
    yield Text.assemble(
        (heading, "bold yellow" if event.warning else "bold"), printable(f"  {details}".rstrip())
    )


def _detail(key: str, value: str) -> str:
    is_size = key in ("memory_target", "ceiling", "disk_target") and value.isdecimal()
    return format_size(int(value)) if is_size else value


def _describe_change(change: operator.ShareChange) -> Iterator[Text]:
    yield Text(f"{_when(change.time)}  shares {'moved' if change.applied else 'advised'}", "bold")
    yield Text(printable(f"    because: {change.cause}"))
    moves = sorted(change.moves.items(), key=lambda item: (-abs(item[1].after - item[1].before), item[0]))
    for name, move in moves[:_MOST_TABLES_SHOWN]:
        yield Text(printable(f"    {name}: {format_size(move.before)} to {format_size(move.after)}"))
    yield Text(f"    10% more memory would save {change.saving_from_more_memory:.1%} of what misses cost")


def describe_period(period: operator.DiskPeriod, first: str = "") -> Iterator[Text]:
    yield Text(f"{_when(period.time)}  disk, in the last {period.seconds:,.0f} s", "bold")
    yield Text(f"    steps waited {period.wait_seconds:,.2f} s for it, summed over ranks")
    tables = sorted(period.tables.items(), key=lambda item: (item[0] != first, -item[1].restored, item[0]))
    for name, rows in tables[:_MOST_TABLES_SHOWN]:
        moved = f"spilled {rows.spilled:,}, restored {rows.restored:,}, dropped {rows.dropped:,}"
        held = f"{rows.ids:,} in memory, {rows.disk_ids:,} on disk"
        yield Text(
            printable(
                f"    {name}: {moved}; {held if rows.ids or rows.disk_ids else 'no worker holds it now'}"
            )
        )
    yield from _left_out(len(tables))


def _left_out(tables: int) -> Iterator[Text]:
    if tables > _MOST_TABLES_SHOWN:
        yield Text(f"    and {tables - _MOST_TABLES_SHOWN} more tables; --json lists all")


def describe(decision: operator.Decision, first: str = "") -> Iterator[Text]:
    """A heading, and a line for each victim: `first`, and then those asked for most."""
    state = decision.state.replace("_", " ")
    if decision.HasField("seconds"):
        state += f" {'after' if decision.state == 'withdrawn' else 'in'} {decision.seconds * 1000:,.0f} ms"
    number = f"#{decision.id} " if decision.id else ""
    heading = f"{number}{_when(decision.time)}  {decision.tbe}  {', '.join(decision.reasons)}"
    yield Text.assemble((printable(heading), "bold"), f"  ({state})")
    yield Text(printable(f"    because: {decision.cause}"))
    if decision.state == "withdrawn":
        yield Text("    the cause passed before every shard had evicted")
    victims = sorted(decision.victims.items(), key=lambda item: (item[0] != first, -item[1].asked, item[0]))
    for name, victim in victims[:_MOST_TABLES_SHOWN]:
        yield Text(printable(f"    {name}: {_figures(decision, decision.counts.get(name), victim)}"))
    yield from _left_out(len(victims))
    if decision.error:
        yield Text(printable(f"    error: {decision.error}"), "red")
    if decision.HasField("fold"):
        yield _describe_fold(decision.fold, first)


def _describe_fold(fold: operator.Fold, first: str) -> Text:
    tables = sorted(fold.freed.items(), key=lambda item: (item[0] != first, -item[1], item[0]))
    freed = ", ".join(f"{ids:,} of {name}" for name, ids in tables[:_MOST_TABLES_SHOWN] if ids)
    freed += ", ..." * (bool(freed) and len(tables) > _MOST_TABLES_SHOWN)
    return Text(
        printable(
            f"    the last of {fold.decisions:,} since {_when(fold.since)}, which freed {freed or 'nothing'}"
        )
    )


def _figures(decision: operator.Decision, ids: int | None, victim: operator.Victim) -> str:
    if {Drop.DISK_FAULT, Drop.DAMAGE} & set(decision.reasons):
        return f"dropped {victim.freed:,}"
    spills = victim.HasField("spilled")
    held = "" if ids is None else f"{ids:,} IDs{' on disk' * decision.on_disk}, "
    asked = f"{held}keep {victim.keep:,}, asked {victim.asked:,}"
    if decision.state in ("dry_run", "observed"):
        return asked + ", which would be spilled" * spills
    if decision.on_disk:
        return f"{asked}, dropped {victim.freed:,}"
    return f"{asked}, freed {victim.freed:,}" + f", spilled {victim.spilled:,}" * spills
