"""The commands with which an operator steps in."""

import time

import click

from evictd.cli.connecting import with_client
from evictd.cli.history import describe
from evictd.cli.output import console, json_option, print_json
from evictd.client import Client, as_document
from evictd_core.errors import InputError
from evictd_core.tables import check_name
from evictd_core.units import format_size, parse_count, parse_duration, parse_size
from evictd_proto.v1 import operator_pb2 as operator

_POLL_INTERVAL = 0.05


@click.command()
@click.argument("table", required=False)
@click.option("--tbe", metavar="NAME", help="Evict from every table of this TBE, instead of from one TABLE.")
@click.option("--keep", metavar="N", help="The IDs to keep.  [default: each table's keep limit]")
@click.option("--spilled", is_flag=True, help="Drop rows that are on disk, and leave those in memory alone.")
@click.option("--dry-run", is_flag=True, help="Only show what would happen.")
@click.option("--wait", is_flag=True, help="Wait until every shard has answered; exit 1 unless all obeyed.")
@click.option("--timeout", metavar="TIME", default="60s", show_default=True, help="How long --wait waits.")
@json_option
@with_client
def evict(
    client: Client,
    table: str | None,
    tbe: str | None,
    keep: str | None,
    spilled: bool,
    dry_run: bool,
    wait: bool,
    timeout: str,
    as_json: bool,
) -> None:
    """Evict from a table or a TBE now.

    Workers carry it out at their next step. It is done once, and sets no standing limit.
    """
    if (table is None) == (tbe is None):
        raise InputError("name either a TABLE or a --tbe")
    check_name("TBE" if table is None else "table", tbe if table is None else table)
    deadline = time.monotonic() + parse_duration(timeout)
    limit = None if keep is None else parse_count(keep, minimum=0)
    request = operator.EvictRequest(table=table, tbe=tbe, keep=limit, dry_run=dry_run)
    if spilled:
        if not client.status(limit=1).HasField("disk"):
            raise InputError(f"no table spills, or the daemon at {client.address} is too old for --spilled")
        request = operator.EvictRequest(spilled_table=table, spilled_tbe=tbe, keep=limit, dry_run=dry_run)
    waiting, decisions = wait and not dry_run, []
    while True:
        answer = client.call(request)
        if answer.HasField("decision"):
            decisions.append(_outcome(client, answer.decision, deadline) if waiting else answer.decision)
        # A shard takes one command at a time, so ask again for those that were busy with another.
        if not (waiting and answer.busy and time.monotonic() < deadline):
            break
        time.sleep(_POLL_INTERVAL)

    if as_json:
        print_json(
            {"decisions": list(map(as_document, decisions)), "why_not": "" if decisions else answer.why_not}
        )
    elif decisions:
        console().print(*(line for decision in decisions for line in describe(decision)), sep="\n")
    else:
        click.echo(f"Nothing to evict: {answer.why_not}.")
    states = {decision.state for decision in decisions} - {"done"}
    if waiting and (answer.busy or states):
        late = answer.busy or "pending" in states
        problem = (
            f"not every shard has answered after {timeout}"
            if late
            else f"the eviction ended as {min(states)}"
        )
        click.echo(f"evictd: {problem}", err=True)
        raise click.exceptions.Exit(1)
    if answer.busy and decisions:
        click.echo(
            "evictd: shards that are busy with another command are left out; --wait covers them", err=True
        )


def _outcome(client: Client, decision: operator.Decision, deadline: float) -> operator.Decision:
    while decision.state == "pending" and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL)
        found = client.history(decision_id=decision.id)
        if not found:
            raise InputError(f"the daemon no longer knows decision {decision.id}; it may have restarted")
        decision = found[0]
    return decision


@click.command()
@json_option
@with_client
def pause(client: Client, as_json: bool) -> None:
    """Stop the rule's triggers; the ceiling still holds."""
    answer = client.call(operator.SetPausedRequest(paused=True))
    _confirm(
        "Paused. At the ceiling, workers will make room for new IDs by themselves.",
        answer.stored,
        as_json,
    )


@click.command()
@json_option
@with_client
def resume(client: Client, as_json: bool) -> None:
    """Undo a pause."""
    _confirm("Resumed.", client.call(operator.SetPausedRequest(paused=False)).stored, as_json)


@click.command("set-target")
@click.argument("size", required=False)
@click.option(
    "--ceiling", metavar="SIZE", help="The hard line.  [default: its configured ratio to the target]"
)
@click.option("--clear", is_flag=True, help="Return to the configured target and ceiling.")
@click.option("--force", is_flag=True, help="Allow a target under 1% of what the tables hold.")
@json_option
@with_client
def set_target(
    client: Client, size: str | None, ceiling: str | None, clear: bool, force: bool, as_json: bool
) -> None:
    """Override the memory target, such as with 8GiB.

    With --ceiling alone, the target stays at what it is now.
    """
    if clear == (size is not None or ceiling is not None):
        raise InputError("give either a SIZE, such as 8GiB, and perhaps a --ceiling, or else --clear")
    request = operator.SetTargetRequest(memory_target=None if size is None else parse_size(size), force=force)
    if ceiling is not None:
        request.ceiling, before = parse_size(ceiling), client.status(limit=1)
        if not before.uptime_seconds:  # such a daemon would take the target, and pass over the ceiling
            raise InputError(f"the daemon at {client.address} is too old for --ceiling; nothing was changed")
        request.memory_target = request.memory_target or before.memory_target
    answer = client.call(request)
    status = client.status(limit=1)
    sizes = map(format_size, (status.memory_target, status.ceiling, status.bytes))
    _confirm(
        "The target is {}, and the ceiling {}. The tables hold {}.".format(*sizes), answer.stored, as_json
    )
    if answer.warning:
        click.echo(f"evictd: {answer.warning}", err=True)


@click.command("clear-overrides")
@json_option
@with_client
def clear_overrides(client: Client, as_json: bool) -> None:
    """Undo both set-target and pause."""
    _confirm("Overrides cleared.", client.call(operator.ClearOverridesRequest()).stored, as_json)


@click.command("remove-rank")
@click.argument("rank", type=click.IntRange(0, 2**31))
@json_option
@with_client
def remove_rank(client: Client, rank: int, as_json: bool) -> None:
    """Declare a silent or missing rank dead.

    Its rows stop counting, and its allowance goes to the others. Be sure that its process is gone: if it is
    only cut off, its memory is outside the ceiling until it returns.
    """
    client.call(operator.RemoveRankRequest(rank=rank))
    if as_json:
        print_json({"removed": rank})
    else:
        click.echo(f"Rank {rank} removed.")


def _confirm(message: str, stored: bool, as_json: bool) -> None:
    if as_json:
        print_json({"stored": stored})
        return
    click.echo(message)
    if not stored:
        click.echo(
            "evictd: this will not survive a restart; give the daemon a writable --state-file", err=True
        )
