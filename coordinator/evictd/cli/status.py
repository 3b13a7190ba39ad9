"""`evictd status`: the live job, once or as a view that refreshes."""

import contextlib
import textwrap
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import click
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from evictd.cli.connecting import with_client
from evictd.cli.output import bar, console, grid, json_option, print_json
from evictd.client import Client, as_document
from evictd.config import describe_reserve
from evictd_core.errors import InputError, printable
from evictd_core.units import format_size
from evictd_proto.v1 import operator_pb2 as operator

Status = operator.GetStatusResponse
_Row = tuple[tuple[float, ...], Sequence[str | Text]]
"""Its urgency, for when not all can be shown, and its cells."""
_MOST_ROWS = 24
_NAME_WIDTH = 18
_STILL_REFUSED = 15.0
"""A refused worker calls every second, so after so many without a call its refusal is over."""
_SLOW_START = 60.0
_MANY_TURNED_AWAY = 0.05
"""Of a table's misses, as in the alert."""


@click.command()
@click.option(
    "--watch", "-w", is_flag=True, help="Refresh every second, fitted to the terminal, until Ctrl-C."
)
@click.option(
    "--all", "everything", is_flag=True, help="List every table, rank and host, not only the fullest."
)
@json_option
@with_client
def status(client: Client, watch: bool, everything: bool, as_json: bool) -> None:
    """Show the job's memory, tables, ranks and hosts."""
    screen = console()
    if watch and as_json:
        raise InputError("--watch is for a terminal, and cannot be used with --json")
    if as_json:
        print_json(as_document(client.status()))
    elif watch:
        with contextlib.suppress(KeyboardInterrupt):
            _watch(client, screen)
    else:
        screen.print(
            render(client.status(0 if everything else _MOST_ROWS), None if everything else _MOST_ROWS)
        )


def _watch(client: Client, screen: Console) -> None:
    view = fit(client.status(_MOST_ROWS), screen)  # a wrong address fails here, before the screen is taken
    with Live(view, console=screen, screen=screen.is_terminal, auto_refresh=False) as live:
        while True:
            if not screen.is_terminal:
                screen.print(view, "")
            time.sleep(1)
            try:
                view = fit(client.status(_MOST_ROWS), screen)
            except InputError as error:
                view = Text(printable(f"{error} Still trying."), "red")
            live.update(view, refresh=True)


def fit(status: Status, screen: Console) -> RenderableType:
    """The fullest view that the screen has the height for."""
    for rows in (_MOST_ROWS, 16, 12, 9, 7, 5, 4, 3, 2, 1):
        view = render(status, rows, compact=True)
        if len(screen.render_lines(view, pad=False)) <= screen.height:
            break
    return view


@dataclass
class _Listing:
    headers: Sequence[str]
    rows: list[_Row]
    total: int
    names: int = 1


def render(status: Status, most_rows: int | None, *, compact: bool = False) -> RenderableType:
    parts: list[RenderableType] = list(_summary(status, compact))
    listings = [_tbes, _tables, _rows, _advice, _miss_costs, _ranks, _disks, _hosts]
    if compact and most_rows == 1:  # all would not fit 24 lines
        spills = status.HasField("disk")
        listings = [_tables, _rows, _ranks, _hosts] if spills else [_tbes, _tables, _advice, _ranks, _hosts]
    for make in listings:
        listing = make(status)
        rows, headers = listing.rows, list(listing.headers)
        limit = most_rows and (max(1, most_rows // 2) if compact and make is not _tables else most_rows)
        if limit and listing.total > limit:
            rows = sorted(rows, key=lambda row: row[0], reverse=True)[:limit]
            headers[0] += f" ({limit} of {listing.total:,})"
        if rows:
            table = grid(headers, (cells for _, cells in rows), names=listing.names)
            if compact:
                table.box, table.header_style = None, "bold underline"
            parts += ["", table]
    return Group(*parts)


def _summary(status: Status, compact: bool) -> Iterator[Text]:
    ranks = [
        f"{status.ranks[state]:,} {state}"
        for state in ("live", "silent", "missing", "left")
        if status.ranks[state]
    ]
    job = f"Ranks of job {_name(status.job)}" if status.job else "Ranks"
    yield Text(f"{job}: {', '.join(ranks)}", "bold") if ranks else _nobody_yet(status)
    sizes = map(format_size, (status.bytes, status.memory_target, status.ceiling, status.peak_bytes))
    yield bar(status.bytes, status.memory_target) + Text("  {} of {}; ceiling {}, peak {}".format(*sizes))
    yield from _disk_summary(status, compact)
    yield from _refusals(status, compact)
    overrides = {
        "target set by an operator": status.overrides.memory_target,
        "ceiling set by an operator": status.overrides.ceiling,
        "paused": status.overrides.paused,
    }
    if notes := [note for note, holds in overrides.items() if holds]:
        yield Text(f"Overrides: {', '.join(notes)} (clear-overrides undoes all)", "yellow")
    if status.HasField("checkpoint_copies") and not compact:
        yield Text(describe_reserve(status.checkpoint_copies))
    if status.observing:
        yield Text("Observing: nothing is commanded or limited.", "yellow")
    if status.scope == "rank":
        yield Text("Each rank is judged alone; the figures below are sums over ranks.")
    if status.HasField("saving_from_advice"):
        savings = f"10% more memory would save {status.saving_from_more_memory:.1%} of {_saved(status)}"
        has_costs = any(table.advice.HasField("miss_cost") for table in status.tables.values())
        adapt = "Shares follow the loss" if status.objective == "loss" and has_costs else "Shares adapt"
        lead = adapt if status.split == "adaptive" else "Advice"
        yield Text(f"{lead}: {savings}, the best split {status.saving_from_advice:.1%}.")
        if status.objective == "loss" and not has_costs:
            yield Text("No worker has said what a miss costs, so all misses count alike.", "yellow")
    if status.dropped_statistics and not compact:
        yield Text(f"Statistics dropped because they made no sense: {status.dropped_statistics:,}.", "yellow")
    for warning in status.warnings[: 3 if compact else None]:
        yield Text(printable(warning), "red", no_wrap=compact, overflow="ellipsis" if compact else None)


def _saved(status: Status) -> str:
    if status.objective == "loss":
        return "what misses cost"
    return "misses and restores" if status.HasField("disk") else "misses"


def _disk_summary(status: Status, compact: bool) -> Iterator[Text]:
    if not status.HasField("disk"):
        return
    disk = status.disk
    used, index = format_size(disk.bytes), f"index {format_size(disk.index_bytes)} in memory"
    if disk.target:
        yield bar(disk.bytes, disk.target) + Text(f"  {used} of {format_size(disk.target)} on disk; {index}")
    else:
        yield Text(f"{used} on disk, with no disk_target; {index}")
    if not compact:
        files = (
            f"Files take {format_size(disk.file_bytes)}, and {format_size(disk.written_bytes)} were written"
        )
        yield Text(f"{files}. Ranks waited {disk.wait_seconds:,.1f} s for the disk.")


def _nobody_yet(status: Status) -> Text:
    if status.reached or status.uptime_seconds < _SLOW_START:
        return Text("No worker has connected yet.", "bold")
    since = f"in the {_duration(status.uptime_seconds)} since the daemon started"
    return Text(f"No worker has connected yet, {since}. A job that is training has no budget.", "bold red")


def _refusals(status: Status, compact: bool) -> Iterator[Text]:
    for refusal in status.refusals[: 1 if compact else None]:
        times = "once" if refusal.attempts == 1 else f"{refusal.attempts:,} times"
        ago, cause = _duration(refusal.seconds_ago), printable(refusal.cause)
        if compact:
            cause = textwrap.shorten(cause, 200, placeholder="…")
        if refusal.seconds_ago < _STILL_REFUSED:
            yield Text(f"Workers are refused ({times}, last {ago} ago): {cause}.", "red")
        elif not (compact and status.ranks["live"]):
            yield Text(f"Earlier refusal ({times}, last {ago} ago): {cause}.", "dim")


def _tbes(status: Status) -> _Listing:
    rows: list[_Row] = []
    for name, tbe in sorted(status.tbes.items()):
        nearest = max(tbe.bytes / max(1, tbe.share), tbe.ids / tbe.trigger_count if tbe.trigger_count else 0)
        cells: list[str | Text] = [
            _name(name),
            _count(tbe.ids),
            _count(tbe.trigger_count, "-"),
            format_size(tbe.bytes),
        ]
        rows.append(((nearest,), [*cells, format_size(tbe.share), bar(nearest, 1)]))
    return _Listing(("TBE", "IDs", "trigger", "bytes", "share", "to a trigger"), rows, len(rows))


def _tables(status: Status) -> _Listing:
    rows: list[_Row] = []
    for name, table in sorted(status.tables.items(), key=lambda item: (item[1].tbe, item[0])):
        trigger = _count(table.trigger_count, "-")
        if table.trigger_count_per_rank and table.shards > 1:
            trigger = f"{table.shards}×{_count(table.trigger_count_per_rank)}"
        fill = bar(table.bytes, table.share, 4) if table.evictable else Text("unevictable")
        if table.at_floor:
            fill = Text("at floor", "red")
        missed = f"{table.misses / table.lookups:.1%}" if table.lookups else "-"
        starved = table.turned_away > _MANY_TURNED_AWAY * table.misses
        cells: list[str | Text] = [
            _name(name),
            _count(table.ids),
            trigger,
            format_size(table.share),
            fill,
            _count(table.evicted),
            missed,
            Text(_count(table.turned_away), "red" if starved else ""),
        ]
        rows.append(
            ((bool(table.at_floor), starved, table.evictable, table.bytes / max(1, table.share)), cells)
        )
    headers = ("table", "IDs", "trigger", "share", "of share", "evicted", "missed", "turned\naway")
    return _Listing(headers, rows, len(rows))


def _rows(status: Status) -> _Listing:
    """Where each table's rows are, and where they went, in a job that spills."""
    rows: list[_Row] = []
    tables = sorted(status.tables.items(), key=lambda item: (item[1].tbe, item[0]))
    for name, table in tables if any(table.HasField("spill") for _, table in tables) else ():
        spill, by = table.spill, table.dropped_by
        on_disk: list[str | Text] = ["-"] * 4
        if table.HasField("spill"):
            fill = f"{spill.bytes / spill.share:.0%}" if spill.share else "-"
            on_disk = [_count(spill.ids), fill, _count(spill.spilled), _count(spill.restored)]
        faults = [by.get(cause, 0) for cause in ("disk_fault", "damage")]
        lost = [Text(_count(count), "red" if count else "") for count in faults]
        cells = [_name(name, 12), *on_disk, _count(table.dropped - sum(faults)), *lost]
        rows.append(((sum(faults), spill.bytes), cells))
    headers = ("table", "IDs\non disk", "of disk\nshare", "spilled", "restored")
    return _Listing((*headers, "dropped\nfor room", "by a\nfault", "damaged"), rows, len(rows))


def _advice(status: Status) -> _Listing:
    whole = "cost" if status.objective == "loss" else "misses"
    rows: list[_Row] = []
    for name, table in sorted(status.tables.items(), key=lambda item: (item[1].tbe, item[0])):
        if table.HasField("advice"):
            advice = table.advice
            figures = f"{advice.byte_value:.1f}× average", f"{advice.saving_from_more_memory:.1%} of {whole}"
            cells = [_name(name), format_size(table.share), format_size(advice.share), *figures]
            rows.append(((abs(advice.share - table.share),), cells))
    return _Listing(("table", "share", "best share", "a byte saves", "10% more saves"), rows, len(rows))


def _miss_costs(status: Status) -> _Listing:
    rows: list[_Row] = []
    for name, table in sorted(status.tables.items(), key=lambda item: (item[1].tbe, item[0])):
        if (advice := table.advice).HasField("miss_cost"):
            sizes = map(format_size, (table.share, advice.share_for_loss))
            cells = [_name(name), f"{advice.miss_cost:,.2f}× average", *sizes]
            rows.append(((abs(advice.share_for_loss - table.share),), cells))
    return _Listing(("table", "a miss costs", "share", "best for the loss"), rows, len(rows))


def _ranks(status: Status) -> _Listing:
    rows: list[_Row] = []
    for worker in status.workers:
        silent = worker.state != "live"
        state = Text(f"silent {worker.seconds_since_report:,.0f}s", "red") if silent else Text("live")
        state = Text("full", "yellow") if worker.full and not silent else state
        allowance = (
            bar(worker.charged_bytes, worker.allowance_bytes, 6) if worker.allowance_bytes else Text("-")
        )
        usage = max(tier.usage for tier in worker.memory.values())
        cells: list[str | Text] = [
            str(worker.rank),
            _name(worker.host, 12),
            state,
            _count(worker.step),
            format_size(worker.bytes),
        ]
        rows.append(((silent, worker.full, worker.charged_bytes), [*cells, allowance, f"{usage:.0%}"]))
    headers = ("rank", "host", "state", "step", "bytes", "allowance", "memory")
    return _Listing(headers, rows, status.ranks["live"] + status.ranks["silent"], names=3)


def _disks(status: Status) -> _Listing:
    rows: list[_Row] = []
    for worker in status.workers:
        if worker.HasField("disk"):
            disk = worker.disk
            state = Text("failing", "red") if disk.trouble else Text("fine")
            sizes = _count(disk.ids), format_size(disk.file_bytes)
            waits = f"{disk.wait_seconds:,.1f} s", f"{disk.wait_fraction:.0%}"
            rows.append(((bool(disk.trouble), disk.wait_fraction), [str(worker.rank), state, *sizes, *waits]))
    unlisted = status.ranks["live"] + status.ranks["silent"] - len(status.workers)
    headers = ("rank", "disk", "IDs on disk", "files", "waited", "lately")
    return _Listing(headers, rows, len(rows) + unlisted * len(rows) // max(1, len(status.workers)), names=2)


def _hosts(status: Status) -> _Listing:
    rows: list[_Row] = []
    for host in status.hosts:
        for name, tier in sorted(host.memory.items()):
            sizes = (tier.dynamic_bytes, tier.static_bytes, tier.dense_bytes, tier.kjt_bytes)
            usage = bar(tier.usage, 1, 6) if tier.usable_bytes else Text("-")
            if pressure := host.pressure if name == "ddr" else "":
                usage = Text(printable(pressure), "red")
            cells: list[str | Text] = [
                f"{_name(host.name, 12)} {name.upper()}",
                *map(format_size, sizes),
                usage,
            ]
            rows.append(((bool(pressure), tier.usage), cells))
    unlisted = status.host_count - len(status.hosts)
    total = len(rows) + unlisted * len(rows) // max(1, len(status.hosts))
    return _Listing(("host", "dynamic", "static", "dense", "KJT", "of usable"), rows, total)


def _name(name: str, width: int = _NAME_WIDTH) -> str:
    """Long names tend to differ at their ends, so the middle goes."""
    name = printable(name)
    return name if len(name) <= width else f"{name[: width // 2 - 1]}…{name[-(width // 2) :]}"


def _duration(seconds: float) -> str:
    for size, unit in ((86400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit}"
    return f"{seconds:.0f} s"


def _count(count: int, zero: str = "0") -> str:
    for size, unit in ((10**12, "T"), (10**9, "G"), (10**6, "M")):
        if count >= size:
            return f"{count / size:.1f}{unit}"
    return f"{count:,}" if count else zero
