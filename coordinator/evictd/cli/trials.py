"""What the `demo` and `replay` commands have in common."""

import signal
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, NoReturn, TypeVar

import click
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from evictd.cli.output import console
from evictd_core.errors import InputError, printable

if TYPE_CHECKING:
    from evictd.trials.events import EventFile

T = TypeVar("T")

ID_COLUMNS_HELP = "The ID columns, a table each. a+b crosses two, and C1..C26 is a range."
columns_option = click.option(
    "--columns", metavar="A,B,C", help="Names for all the columns of a log that has no header."
)
tight_option = click.option("--tight", is_flag=True, help="Evict in small rounds under a close ceiling.")
time_column_option = click.option(
    "--time-column", metavar="D", help="Numbers or dates that order the events.  [default: the file's order]"
)
seed_option = click.option(
    "--seed", type=click.IntRange(0, 2**32 - 1), default=0, metavar="N", help="Fixes every random choice."
)
spill_option = click.option(
    "--spill",
    is_flag=False,
    flag_value="",
    metavar="[FOLDER]",
    help="Keep evicted rows on disk, in this folder or a temporary one.",
)


def spill_folder(given: str | None, scratch: Path) -> Path | None:
    """Checked now, and not by a trainer or after a long run."""
    if given is None:
        return None
    from evictd.trials.spilling import trial_spill
    from evictd_worker.tables.spill.disk import prepare_folder

    with warnings.catch_warnings(record=True) as cautions:
        prepare_folder(settings := trial_spill(given or scratch))
    for caution in cautions:
        note(str(caution.message).removeprefix("evictd: "))
    return Path(settings.folder)


def parse_option(flag: str, text: str, parse: Callable[[str], T]) -> T:
    try:
        return parse(text.strip())
    except InputError as error:
        raise InputError(f"{flag}: {error}") from None


def parse_each(flag: str, given: Iterable[str], parse: Callable[[str], T]) -> list[T]:
    """The distinct values of an option that may be repeated, or hold a list."""
    return list(dict.fromkeys(parse_option(flag, item, parse) for text in given for item in text.split(",")))


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder. While it exists, SIGTERM and SIGHUP unwind the stack as Ctrl-C does."""
    previous = {
        number: signal.signal(number, lambda number, _: sys.exit(128 + number))
        for number in (signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) is not signal.SIG_IGN
    }
    try:
        with TemporaryDirectory(prefix="evictd-") as folder:
            yield Path(folder)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def progress(doing: str) -> Iterator[Callable[[float], None]]:
    """Show on standard error what fraction is done: as a bar on a terminal, or else as one line."""
    screen = console(stderr=True)
    if not screen.is_terminal:
        screen.print(printable(doing), soft_wrap=True)
        yield lambda fraction: None
        return
    label = TextColumn("{task.description}", markup=False)
    with Progress(
        label, BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), console=screen, transient=True
    ) as bar:
        task = bar.add_task(printable(doing), total=1)
        yield lambda fraction: bar.update(task, completed=fraction)


def note(text: str) -> None:
    click.echo(f"Note: {printable(text)}", err=True)


def fail(cause: str) -> NoReturn:
    """End a command whose input was sound."""
    click.echo(f"evictd: {printable(cause)}", err=True)
    raise click.exceptions.Exit(1)


def read_events(
    path: Path,
    scratch: Path,
    id_columns: str,
    *,
    columns: str | None,
    label: str | None = None,
    time: str | None,
) -> "EventFile":
    from evictd.trials.logs import read_log, split_names

    tables = parse_option("--id-columns", id_columns, split_names)
    names = None if columns is None else parse_option("--columns", columns, split_names)
    with progress(f"Reading {path.name}") as show:
        log = read_log(
            path,
            scratch,
            id_columns=tables,
            columns=names,
            label_column=label,
            time_column=time,
            progress=show,
        )
    for text in log.notes:
        note(text)
    return log.events
