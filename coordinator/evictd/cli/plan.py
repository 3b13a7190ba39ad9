"""`evictd plan`: whether a job will fit its hosts, before it starts."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import groupby
from pathlib import Path

import click
from rich.console import Console
from rich.text import Text

from evictd.cli.output import bar, console, grid, json_option, print_json
from evictd.config import describe_reserve
from evictd.planned_bounds import Bound
from evictd.planned_disk import DiskPlan, SpilledTable
from evictd.planned_job import Hosts
from evictd.planning import Bounds, Load, PlacedTable, Plan, make_plan
from evictd_core.accounting import PLAN_VERSION
from evictd_core.errors import printable
from evictd_core.spill import MOST_DISK_USE
from evictd_core.units import format_size

_MOST_PROBLEMS_SHOWN = 10


@click.command()
@click.argument("config", type=click.Path(path_type=Path))
@json_option
def plan(config: Path, as_json: bool) -> None:
    """Place the tables, and bound each rank's memory.

    CONFIG describes the job under [hosts], [model] and [tables.NAME]; no job need be running. The exit
    status is 1 if something does not fit with the tables at their shares. The TorchRec sharders
    take the JSON as their plan.
    """
    made = make_plan(config)
    if as_json:
        print_json(_document(made))
    else:
        _show(made)
    if made.problems():
        raise click.exceptions.Exit(1)


def _document(made: Plan) -> dict[str, object]:
    def tier(load: Load) -> dict[str, float]:
        return asdict(load) | {
            "used": load.used,
            "usage": load.used / max(1, load.usable),
            "excess": load.excess,
        }

    def table(placed: PlacedTable) -> dict[str, object]:
        entry: dict[str, object] = {"sharding": placed.table.sharding, "ranks": placed.ranks}
        if placed.table.rows is None:
            return entry | {"share": placed.size}
        if placed.table.kernel == "fused_uvm_caching":
            entry["cache_load_factor"] = placed.table.cache_load_factor
        return entry | {"kernel": placed.table.kernel, "bytes": placed.size}

    def ddr(at_shares: Load, bounds: tuple[Load, Load] | None) -> dict[str, object]:
        bound, hard = map(tier, bounds) if bounds else (None, None)
        return {"ddr": tier(at_shares), "ddr_bound": bound, "ddr_hard_bound": hard}

    worst = made.bounds
    return {
        "version": PLAN_VERSION,
        "fits": not made.problems(),
        "problems": made.problems(),
        "fits_at_bound": not (made.problems() or made.risks()),
        "risks": made.risks(),
        "memory_target": made.memory_target,
        "ceiling": worst and worst.ceiling,
        "checkpoint_copies": made.checkpoint_copies,
        "world_size": made.hosts.world_size,
        "ranks_each": made.hosts.ranks_each,
        "tables": {placed.table.name: table(placed) for placed in made.tables},
        "ranks": [
            {"rank": rank, "host": rank // made.hosts.ranks_each}
            | ddr(load, (worst.ranks[rank], worst.hard_ranks[rank]) if worst else None)
            | ({"hbm": tier(made.rank_hbm[rank])} if made.rank_hbm else {})
            for rank, load in enumerate(made.rank_ddr)
        ],
        "hosts": [
            {"host": host} | ddr(load, (worst.hosts[host], worst.hard_hosts[host]) if worst else None)
            for host, load in enumerate(made.host_ddr)
        ],
        "disk": made.disk and asdict(made.disk),
        "disk_bound": asdict(worst.disk) if worst and worst.disk else None,
    }


def _show(made: Plan) -> None:
    screen = console()
    screen.print(f"Memory target {format_size(made.memory_target)}, with each dynamic table at its share")
    screen.print(describe_reserve(made.checkpoint_copies) + "\n")
    tables = (
        (
            p.table.name,
            p.table.kernel if p.table.rows else "dynamic",
            p.table.sharding,
            _spans(p.ranks),
            format_size(p.size),
        )
        for p in made.tables
    )
    screen.print(grid(("table", "kind", "sharding", "ranks", "size"), tables, names=4))

    sections = (
        ("rank", "HBM of each rank", made.rank_hbm),
        ("rank", "DDR of each rank, out of its host's", made.rank_ddr if made.hosts.ranks_each > 1 else []),
        ("host" if made.hosts.ranks_each > 1 else "rank", "DDR of each host", made.host_ddr),
    )
    for holder, title, loads in sections:
        if loads:
            screen.print(f"\n{title}: {format_size(loads[0].usable)} usable", style="bold")
            parts = ["dynamic", "static", "dense", "KJT", "used"]
            if any(load.copies for load in loads):
                parts.insert(1, "copies")
            screen.print(grid((holder, *parts, "of usable"), _runs(_cells(load, parts) for load in loads)))

    if made.bounds:
        _show_bounds(screen, made.bounds, made.hosts)
    if made.disk:
        _show_disk(screen, made.disk, made.bounds.disk if made.bounds else None, made.hosts)

    if problems := made.problems():
        screen.print("\nIt does not fit:", style="red")
    elif problems := made.risks():
        screen.print("\nIt fits while each table keeps to its share, but:", style="yellow")
    else:
        screen.print("\nIt fits.", style="green")
    for problem in problems[:_MOST_PROBLEMS_SHOWN]:
        screen.print(f"  {printable(problem)}")
    if len(problems) > _MOST_PROBLEMS_SHOWN:
        screen.print(f"  and {len(problems) - _MOST_PROBLEMS_SHOWN:,} more, which --json lists")


def _show_bounds(screen: Console, bounds: Bounds, hosts: Hosts) -> None:
    holders = {"rank": (bounds.ranks, bounds.hard_ranks), "host": (bounds.hosts, bounds.hard_hosts)}
    rows = [
        [f"{holder} {numbers}", *cells]
        for holder in _holders(hosts)
        for numbers, *cells in _runs(
            [
                *map(format_size, (load.dynamic, load.used)),
                bar(load.used, load.usable),
                format_size(hard.used),
            ]
            for load, hard in zip(*holders[holder], strict=True)
        )
    ]
    screen.print(f"\nUpper bounds on DDR, under a ceiling of {format_size(bounds.ceiling)}", style="bold")
    screen.print(grid(("", "dynamic", "bound", "of usable", "hard bound"), rows))
    screen.print(
        "The bound lets a table take all the room of its TBE. It assumes that every rank\n"
        "stays in the job, that the job grows by less than ceiling − target while an\n"
        f"eviction is on its way, and that no row shard is over {bounds.row_skew:,g}× an even part.\n"
        "The hard bound assumes none of that. Neither counts the trainers' own processes."
    )


def _holders(hosts: Hosts) -> list[str]:
    return ["rank", "host"] if hosts.ranks_each > 1 else ["rank"]


def _show_disk(screen: Console, disk: DiskPlan, bound: Bound | None, hosts: Hosts) -> None:
    if disk.tables:
        index = format_size(sum(table.index_bytes for table in disk.tables.values()))
        target = f"Disk target {format_size(disk.target)}" if disk.target else "No disk target"
        screen.print(f"\n{target}; the index takes {index} off the memory target", style="bold")
        headings = ("table", "rows in\nmemory", "spilled", "dropped", "restored\na step", "disk\nshare")
        screen.print(grid(headings, ((name, *_spilled_cells(table)) for name, table in disk.tables.items())))
    if any(disk.rank_bytes):
        screen.print(
            f"\nA step waits up to {disk.wait_seconds_each_step * 1000:,.1f} ms for the disk, at "
            f"{hosts.disk_reads:,} reads a second on each host.\n"
            "That and the restores hold if all IDs are equally likely, and none is cached.\n"
            "`evictd replay --spill FOLDER` measures both on a real log."
        )
        needs = {"rank": disk.rank_bytes, "host": disk.host_bytes}
        worst = {"rank": bound.ranks, "host": bound.hosts} if bound else {}
        for holder in _holders(hosts):
            screen.print(
                f"\nDisk of each {holder}: files take up to {MOST_DISK_USE}× their rows", style="bold"
            )
            rows = _runs(
                [format_size(size), format_size(worst[holder][number]) if worst else "none"]
                for number, size in enumerate(needs[holder])
            )
            screen.print(grid((holder, "at shares", "bound"), rows))
    for warning in disk.warnings:
        screen.print(printable(f"Warning: {warning}"), style="yellow")


def _spilled_cells(table: SpilledTable) -> list[str]:
    counts = (table.rows_in_memory, table.rows_on_disk, table.rows_dropped, table.restored_each_step)
    share = format_size(table.disk_share) if table.disk_share else "–"
    return [*("–" if count is None else f"{count:,}" for count in counts), share]


def _cells(load: Load, parts: Sequence[str]) -> list[str | Text]:
    sizes = (getattr(load, part.lower()) for part in parts)
    return [*(format_size(size) if size else "–" for size in sizes), bar(load.used, load.usable)]


def _runs(rows: Iterable[list[str | Text]]) -> Iterator[list[str | Text]]:
    """A row for each run of neighbours that read the same, led by their numbers."""
    for cells, run in groupby(enumerate(rows), key=lambda pair: pair[1]):
        yield [_spans([number for number, _ in run]), *cells]


def _spans(numbers: Sequence[int]) -> str:
    """Write 0, 1, 2, 5 as "0–2, 5"."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
