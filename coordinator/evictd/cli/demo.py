"""`evictd demo`."""

from contextlib import ExitStack
from pathlib import Path

import click

from evictd.cli import trials
from evictd.cli.output import console, json_option, print_json
from evictd.config import KEYS
from evictd.trials.demo.processes import DemoError
from evictd_core.errors import InputError, printable
from evictd_core.installing import require_worker_extra
from evictd_core.units import parse_duration, parse_size

DEFAULT_TARGET = "512KiB"


@click.command()
@click.option("--data", type=click.Path(path_type=Path), metavar="F", help="Events, as CSV, TSV or Parquet.")
@click.option("--id-columns", metavar="A,B", help=trials.ID_COLUMNS_HELP)
@click.option("--label-column", metavar="C", help="The number to predict, such as a rating or a click.")
@trials.time_column_option
@trials.columns_option
@click.option("--memory-target", metavar="SIZE", help=f"The budget.  [default: {DEFAULT_TARGET}]")
@trials.tight_option
@click.option("--objective", metavar="misses|loss", help="Make the shares adaptive, to save this.")
@click.option("--address", metavar="ADDRESS", help="Use the daemon that runs there, and its budget.")
@click.option(
    "--duration", metavar="TIME", help="Go over the events again and again for this long, such as 10m."
)
@trials.spill_option
@trials.seed_option
@json_option
def demo(
    data: Path | None,
    id_columns: str | None,
    label_column: str | None,
    time_column: str | None,
    columns: str | None,
    memory_target: str | None,
    tight: bool,
    objective: str | None,
    address: str | None,
    duration: str | None,
    spill: str | None,
    seed: int,
    as_json: bool,
) -> None:
    """Watch two trainers being held to a budget.

    Starts a daemon and two trainer processes, trains a small model, and compares the run with one that
    evicts nothing. Without --data the events are synthetic.

    \b
    Example:
      evictd demo --data ratings.csv --id-columns userId,movieId \\
          --label-column rating --time-column timestamp --memory-target 256KiB
    """
    require_worker_extra("demo")
    if data and not (id_columns and label_column):
        raise InputError("--data needs --id-columns and --label-column")
    if not data and (id_columns or label_column or time_column or columns):
        raise InputError(
            "--columns, --id-columns, --label-column and --time-column name columns of --data, which is missing"
        )
    if address and memory_target:
        raise InputError("the daemon at --address has a budget of its own; leave out --memory-target")
    flags = ["--tight"] * tight
    if objective is not None:
        flags += [
            "--split",
            "adaptive",
            "--objective",
            trials.parse_option("--objective", objective, KEYS["objective"]),
        ]
    if address and flags:
        raise InputError(
            "the daemon at --address has settings of its own; give it --tight or --objective there"
        )
    target = trials.parse_option(
        "--memory-target", DEFAULT_TARGET if memory_target is None else memory_target, parse_size
    )
    seconds = None if duration is None else trials.parse_option("--duration", duration, parse_duration)

    from evictd.trials.demo import run, view
    from evictd.trials.synthetic import drifting_events

    screen = console(stderr=as_json)
    daemon = run.running_daemon(address) if address else None
    try:
        with ExitStack() as stack:
            scratch = stack.enter_context(trials.scratch_folder())
            folder = trials.spill_folder(spill, scratch)
            if data and id_columns:
                events = trials.read_events(
                    data, scratch, id_columns, columns=columns, label=label_column, time=time_column
                )
                screen.print(printable(f"{events.events:,} events from {data.name}."))
            else:
                events = drifting_events(scratch, seed=seed)
                screen.print(
                    f"{events.events:,} synthetic events, made from seed {seed}. For your own, see --data."
                )
            daemon = daemon or stack.enter_context(run.own_daemon(target, scratch, flags))
            metrics = f", and its metrics at http://{daemon.metrics_address}/metrics" * bool(
                daemon.metrics_address
            )
            screen.print(printable(f"The daemon is at {daemon.address}{metrics}"))
            watcher = stack.enter_context(view.watching(screen))
            outcome = run.train(daemon, events, scratch, watcher, seed=seed, duration=seconds, spill=folder)
    except DemoError as error:
        trials.fail(str(error))
    if as_json:
        print_json(view.document(outcome, synthetic=not data))
    else:
        screen.print(view.summary(outcome, synthetic=not data))
