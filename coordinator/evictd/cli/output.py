"""How commands print: tables for people, JSON for programs."""

import json
from collections.abc import Iterable, Sequence

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from evictd_core.errors import printable

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")


def console(*, stderr: bool = False) -> Console:
    """A console that reads no markup or emoji codes into users' names."""
    screen = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not screen.is_terminal:
        screen.width = 200  # a pipe has no edge to fold at
    return screen


def print_json(document: object) -> None:
    click.echo(json.dumps(document, indent=2))


def grid(headers: Sequence[str], rows: Iterable[Sequence[str | Text]], *, names: int = 1) -> Table:
    """A table whose first `names` columns are text, and the rest figures."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for position, header in enumerate(headers):
        if position < names:
            table.add_column(header, overflow="fold")
        else:
            table.add_column(header, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else printable(cell) for cell in row))
    return table


def bar(used: float, limit: float, width: int = 10) -> Text:
    """How much of a limit is used: yellow from 90%, red past it."""
    fraction = used / limit if limit > 0 else 0.0
    filled = min(width, round(fraction * width))
    colour = "red" if fraction > 1 else "yellow" if fraction >= 0.9 else "green"
    percent = f" {fraction:4.0%}" if fraction < 9.995 else " >999%"
    return Text.assemble(("█" * filled, colour), ("░" * (width - filled), "dim"), percent)
