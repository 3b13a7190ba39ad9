"""`evictd serve`."""

import os
from pathlib import Path

import click

from evictd.config import load_config


@click.command()
@click.option(
    "--config",
    type=click.Path(path_type=Path),
    envvar="EVICTD_CONFIG",
    help="A TOML file. It is reloaded when it changes.",
)
@click.option("--memory-target", metavar="SIZE", help="The job's budget, such as 10GiB, or auto.")
@click.option("--ceiling", metavar="SIZE", help="The hard line.  [default: 1.1 times the target]")
@click.option(
    "--disk-target",
    metavar="SIZE",
    help="The budget for spilled rows.  [default: what the disks have room for]",
)
@click.option("--listen", metavar="ADDRESS", help="HOST:PORT or unix:PATH.  [default: 127.0.0.1:7451]")
@click.option(
    "--metrics-listen",
    metavar="ADDRESS",
    help="For /metrics, /healthz and /readyz.  [default: 127.0.0.1:9451]",
)
@click.option("--scope", metavar="job|rank", help="Judge the job as a whole, or each rank alone.")
@click.option(
    "--victims", metavar="over_trigger|over_keep", help="Which tables of a TBE that fired are evicted."
)
@click.option("--split", metavar="thresholds|adaptive", help="How the target is split over the tables.")
@click.option("--objective", metavar="misses|loss", help="What adaptive shares save.  [default: misses]")
@click.option(
    "--tight", is_flag=True, help="Evict in small rounds under a close ceiling, to leave less memory empty."
)
@click.option("--every-steps", metavar="N", help="Also trim every table to its keep limit every N steps.")
@click.option(
    "--cooldown", metavar="TIME", help="Leave a TBE alone for this long after a decision, such as 30s."
)
@click.option(
    "--reserved", metavar="FRACTION", help="The part of a host's memory that is not usable.  [default: 0.15]"
)
@click.option(
    "--checkpoint-copies",
    metavar="N",
    help="Under auto, leave room for N copies of the tables, such as a state_dict().  [default: 0]",
)
@click.option("--min-free", metavar="FRACTION", help="Evict when a host has less free.  [default: 0.05]")
@click.option(
    "--pressure-grace",
    metavar="TIME",
    help="How long others must keep a host short before a cut.  [default: 5s]",
)
@click.option(
    "--pressure-floor",
    metavar="FRACTION",
    help="The part of its rows that a short host keeps.  [default: 0.5]",
)
@click.option("--observe", is_flag=True, help="Decide, log and export, but command and limit nothing.")
@click.option("--job", metavar="NAME", help="Serve only this job.  [default: the first to connect]")
@click.option(
    "--state-file",
    metavar="FILE",
    help="Where overrides are stored, with the history beside it.  [default: in ~/.local/state/evictd]",
)
@click.option("--tls-cert", metavar="FILE", help="The daemon's certificate, in PEM.")
@click.option("--tls-key", metavar="FILE", help="Its key.")
@click.option("--tls-client-ca", metavar="FILE", help="Require client certificates from this authority.")
@click.option("--token-file", metavar="FILE", help="Require a token from this file of workers and readers.")
@click.option(
    "--operator-token-file",
    metavar="FILE",
    help="Require a token from this file for calls that change anything.",
)
@click.option("--insecure", is_flag=True, help="Listen beyond loopback without TLS and authentication.")
@click.option(
    "--log-format", metavar="auto|json|text", help="auto is text on a terminal, and JSON elsewhere."
)
@click.option(
    "--log-level", metavar="debug|info|warning|error", help="The least that is logged.  [default: info]"
)
def serve(config: Path | None, **flags: str | bool | None) -> None:
    """Run the coordinator.

    Workers declare their own tables, so --memory-target is all that it needs. Each flag is also a key in the
    config file and a variable such as EVICTD_MEMORY_TARGET. Flags override the environment, which overrides
    the file.
    """
    from evictd.daemon import serve as daemon

    given = {key: value for key, value in flags.items() if value is not False}
    daemon.serve(lambda: load_config(config, given, os.environ), config)
