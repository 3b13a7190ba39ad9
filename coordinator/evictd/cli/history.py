"""`evictd history`."""

from collections.abc import Iterator
from datetime import datetime

import click
from rich.text import Text

from evictd.cli.connecting import with_client
from evictd.cli.output import console, json_option, print_json
from evictd.client import Client, as_document
from evictd_core.errors import printable
from evictd_proto.v1 import operator_pb2 as operator

_MOST_TABLES_SHOWN = 8


@click.command()
@click.option(
    "--limit", "-n", type=click.IntRange(0, 1000), default=20, show_default=True, help="How many; 0 for all."
)
@click.option("--table", default="", metavar="NAME", help="Only decisions that evict from this table.")
@json_option
@with_client
def history(client: Client, limit: int, table: str, as_json: bool) -> None:
    """List recent decisions, and what each freed."""
    decisions = client.history(limit=limit, table=table)
    if as_json:
        print_json({"decisions": list(map(as_document, decisions))})
    elif decisions:
        console().print(*(line for decision in decisions for line in describe(decision, table)), sep="\n")
    else:
        click.echo("No decisions yet.")


def describe(decision: operator.Decision, first: str = "") -> Iterator[Text]:
    """A heading, and a line for each victim: `first`, and then those asked for most."""
    state = decision.state.replace("_", " ")
    if decision.HasField("seconds"):
        state += f" in {decision.seconds * 1000:,.0f} ms"
    number = f"#{decision.id} " if decision.id else ""
    when = datetime.fromtimestamp(decision.time).strftime("%b %d %H:%M:%S")
    heading = f"{number}{when}  {decision.tbe}  {', '.join(decision.reasons)}"
    yield Text.assemble((printable(heading), "bold"), printable(f": {decision.cause} ({state})"))
    victims = sorted(decision.victims.items(), key=lambda item: (item[0] != first, -item[1].asked, item[0]))
    for name, victim in victims[:_MOST_TABLES_SHOWN]:
        freed = "" if decision.state in ("dry_run", "observed") else f", freed {victim.freed:,}"
        figures = f"{decision.counts[name]:,} IDs, keep {victim.keep:,}, asked {victim.asked:,}{freed}"
        yield Text(printable(f"    {name}: {figures}"))
    if len(victims) > _MOST_TABLES_SHOWN:
        yield Text(f"    and {len(victims) - _MOST_TABLES_SHOWN} more tables; --json lists all")
    if decision.error:
        yield Text(printable(f"    error: {decision.error}"), "red")
