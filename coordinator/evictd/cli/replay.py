"""`evictd replay`."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from itertools import count, groupby, product
from pathlib import Path
from typing import TYPE_CHECKING

import click

from evictd.cli import trials
from evictd.cli.output import console, grid, json_option, print_json
from evictd.config import KEYS, Config, load_config
from evictd.trials.replay import options
from evictd.trials.replay.config_text import config_text
from evictd.trials.replay.report import report as report_page
from evictd.trials.replay.results import DISK_HEADERS, FIGURE_HEADERS, Run, Unlimited, disk_rows, figure_rows
from evictd_core.errors import InputError, printable
from evictd_core.installing import require_worker_extra
from evictd_core.units import format_size, parse_count, parse_size

if TYPE_CHECKING:
    from evictd.trials.events import EventFile
    from evictd.trials.hashing import Ids

_FILE = click.Path(path_type=Path)


@click.command()
@click.argument("log", type=_FILE)
@click.argument("more_targets", nargs=-1, metavar="")  # the rest of `--memory-target 1MiB 2MiB`
@click.option("--id-columns", required=True, metavar="A,B", help=trials.ID_COLUMNS_HELP)
@trials.time_column_option
@trials.columns_option
@click.option(
    "--memory-target",
    "targets",
    multiple=True,
    metavar="SIZE",
    help=f"A budget: a size, or a percentage of full memory.  [default: {options.DEFAULT_BUDGETS}]",
)
@click.option("--split", "splits", multiple=True, metavar="S", help="thresholds (the default) or adaptive.")
@click.option("--policy", "policies", multiple=True, metavar="P", help="blend (the default), lru or lfu.")
@click.option("--dim", "dims", multiple=True, metavar="N", help="Row width, or TABLE=N.  [default: 64]")
@click.option(
    "--dtype",
    "dtypes",
    multiple=True,
    metavar="T",
    help="float32 (the default), float16, bfloat16 or int8; or TABLE=T.",
)
@click.option(
    "--optimizer",
    default=options.DEFAULT_OPTIMIZER,
    metavar="O",
    help="rowwise_adagrad (the default), sgd, adagrad or adam.",
)
@trials.tight_option
@click.option(
    "--batch-size",
    type=click.IntRange(min=1),
    default=256,
    metavar="N",
    help="Events a step.  [default: 256]",
)
@click.option("--config", type=_FILE, metavar="F", help="Take trigger counts, TBEs and settings from here.")
@click.option("--report", type=_FILE, metavar="F", help="Write charts and tables to this HTML file.")
@click.option("--max-miss-rate", metavar="R", help="Choose the smallest budget that meets this, such as 20%.")
@click.option("--write-config", type=_FILE, metavar="F", help="Write the chosen budget's config here.")
@trials.spill_option
@click.option("--disk-target", metavar="SIZE", help="With --spill, the budget for the rows on disk.")
@trials.seed_option
@json_option
def replay(
    log: Path,
    more_targets: tuple[str, ...],
    id_columns: str,
    time_column: str | None,
    columns: str | None,
    targets: tuple[str, ...],
    splits: tuple[str, ...],
    policies: tuple[str, ...],
    dims: tuple[str, ...],
    dtypes: tuple[str, ...],
    optimizer: str,
    tight: bool,
    batch_size: int,
    config: Path | None,
    report: Path | None,
    max_miss_rate: str | None,
    write_config: Path | None,
    spill: str | None,
    disk_target: str | None,
    seed: int,
    as_json: bool,
) -> None:
    """Show what a budget would cost, from an event log.

    Runs LOG (CSV, TSV or Parquet) through the real coordinator and tables, with no network and no model.
    Repeat --memory-target, --split and --policy, or give lists with commas, to try every combination.

    \b
    Example:
      evictd replay ratings.csv --id-columns userId,movieId \\
          --time-column timestamp --memory-target 256KiB,1MiB,50% \\
          --policy blend,lru --report report.html
    """
    require_worker_extra("replay")
    if more_targets and not targets:
        raise InputError(f"{more_targets[0]!r} is one argument too many; for a log in parts, give its folder")
    settings = load_config(config) if config else Config(memory_target="auto")
    settings = replace(settings, tight=tight or settings.tight)
    if disk_target is not None:
        if spill is None:
            raise InputError("--disk-target needs --spill")
        settings = replace(
            settings, disk_target=trials.parse_option("--disk-target", disk_target, parse_size)
        )
    if spill is None and any(table.spill for table in settings.tables.values()):
        trials.note("the config's tables spill, but without --spill this replay drops what it evicts")
    usual_budgets = (
        options.DEFAULT_BUDGETS if settings.memory_target == "auto" else str(settings.memory_target)
    )
    budgets = trials.parse_each(
        "--memory-target", targets + more_targets or [usual_budgets], options.parse_budget
    )
    split_names = trials.parse_each("--split", splits or [settings.split], KEYS["split"])
    if settings.objective == "loss" and "adaptive" in split_names:
        raise InputError(
            f'{config}: objective: "loss" needs a model, and a replay has none; '
            "take the line out, or try `evictd demo --objective loss`"
        )
    policy_names = trials.parse_each("--policy", policies or ["blend"], options.parse_policy)
    given_dims = trials.parse_each("--dim", dims, options.for_a_table(parse_count))
    given_dtypes = trials.parse_each("--dtype", dtypes, options.for_a_table(options.parse_dtype))
    method = trials.parse_option("--optimizer", optimizer, options.parse_optimizer)
    goal = None if max_miss_rate is None else options.parse_miss_rate(max_miss_rate)
    if write_config and goal is None:
        raise InputError("--write-config needs --max-miss-rate, which chooses the budget")
    options.check_outputs([report, write_config], [log, config])

    with trials.scratch_folder() as scratch:
        folder = trials.spill_folder(spill, scratch)
        events = trials.read_events(log, scratch, id_columns, columns=columns, time=time_column)
        widths = options.by_table("--dim", given_dims, events.tables, options.DEFAULT_DIM)
        stored_as = options.by_table("--dtype", given_dtypes, events.tables, options.DEFAULT_DTYPE)
        from evictd.trials.replay import engine

        unlimited = None
        if any(budget.is_fraction for budget in budgets):
            batches = _batches(events, batch_size, "Measuring full memory")
            unlimited = engine.replay_unlimited(batches, widths, optimizer=method, dtypes=stored_as)
        sizes = sorted({budget.bytes(unlimited.peak_bytes if unlimited else 0) for budget in budgets})
        combinations = list(product(split_names, policy_names, sizes))
        runs = []
        for number, (split, policy, size) in enumerate(combinations, start=1):
            doing = f"Run {number} of {len(combinations)}: {format_size(size)}, {split}, {policy}"
            batches = _batches(events, batch_size, doing)
            runs.append(
                engine.replay(
                    batches,
                    widths,
                    size,
                    split=split,
                    policy=policy,
                    optimizer=method,
                    dtypes=stored_as,
                    settings=settings,
                    seed=seed,
                    spill=folder,
                )
            )

    for warning in dict.fromkeys(warning for run in runs for warning in run.warnings):
        trials.note(warning)
    meeting = [run for run in runs if goal is not None and run.miss_rate <= goal]
    chosen = min(meeting, key=lambda run: (run.memory_target, run.miss_rate), default=None)
    facts = _facts(events.events, batch_size, runs[0], unlimited)
    verdict = [f"The smallest budget tried that misses at most {goal:.2%}: {chosen.title}."] if chosen else []
    if as_json:
        print_json(
            {
                "events": events.events,
                "without_eviction": unlimited and asdict(unlimited),
                "runs": [run.as_json() for run in runs],
                "chosen": chosen and runs.index(chosen),
            }
        )
    else:
        _show(facts, runs, verdict)
    if report:
        _write(report, report_page(log.name, facts + verdict, runs, unlimited, chosen))
    if chosen and write_config:
        _keep_a_copy(write_config, text := config_text(chosen))
        _write(write_config, text)
    if goal is not None and not chosen:
        best = min(runs, key=lambda run: run.miss_rate)
        trials.fail(
            f"no budget tried misses at most {goal:.2%}; the best was {best.miss_rate:.2%} ({best.title})"
        )


def _batches(events: "EventFile", size: int, doing: str) -> Iterator[dict[str, "Ids"]]:
    with trials.progress(doing) as show:
        for number, batch in enumerate(events.batches(size)):
            show(number * size / events.events)
            yield batch.lookups()


def _facts(events: int, batch_size: int, run: Run, unlimited: Unlimited | None) -> list[str]:
    rows = ", ".join(f"{name} {table.row_bytes:,} B" for name, table in run.tables.items())
    if len(run.tables) > 3 and len(sizes := {table.row_bytes for table in run.tables.values()}) == 1:
        rows = f"{sizes.pop():,} B in each table"
    facts = [f"{events:,} events in batches of {batch_size:,}. With {run.optimizer}, a row takes: {rows}."]
    if unlimited:
        facts.append(
            f"Without eviction the tables reach {format_size(unlimited.peak_bytes)}, "
            f"and first sightings miss {unlimited.miss_rate:.2%} of lookups."
        )
    return facts


def _show(facts: Sequence[str], runs: Sequence[Run], verdict: Sequence[str]) -> None:
    screen = console()
    screen.print("\n".join(map(printable, facts)))
    for (split, policy), alike in groupby(runs, key=lambda run: (run.split, run.policy)):
        own = list(alike)
        screen.print(f"\nSplit {split}, policy {policy}", style="bold")
        screen.print(grid(("budget", *FIGURE_HEADERS), _by_budget(own, figure_rows)))
        if own[0].disk:
            screen.print("", grid(("budget", *DISK_HEADERS), _by_budget(own, disk_rows)))
    for line in verdict:
        screen.print(f"\n{line}")


def _by_budget(runs: Sequence[Run], rows_of: Callable[[Run], list[list[str]]]) -> list[list[str]]:
    rows = []
    for run in runs:
        (_, *totals), *tables = rows_of(run)
        rows.append([format_size(run.memory_target), *totals])
        rows += [[f"  {name}", *figures] for name, *figures in tables]
    return rows


def _keep_a_copy(path: Path, new_text: str) -> None:
    """The config that is replaced may have been written by hand."""
    try:
        if path.is_file() and path.read_bytes() not in (b"", new_text.encode()):
            copies = (path.with_name(f"{path.name}.~{number}~") for number in count(1))
            copy = shutil.copy2(path, next(copy for copy in copies if not copy.exists()))
            trials.note(f"{path} is replaced, and what it held is kept as {copy}")
    except OSError as error:
        raise InputError(f"{path}: no copy of it can be kept: {error.strerror}") from None


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    click.echo(f"Wrote {printable(str(path))}", err=True)
