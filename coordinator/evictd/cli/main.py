"""The entry point."""

import os
import sys
from importlib import import_module

import click

from evictd_core.errors import InputError, printable

# Each command's module is loaded only when it is called, so that `serve` carries nothing of the others.
_SECTIONS = {
    "Run": {"serve": "serve", "demo": "demo"},
    "Look at a running job": {"status": "status", "history": "history"},
    "Step in": dict.fromkeys(
        ("evict", "pause", "resume", "set-target", "clear-overrides", "remove-rank"), "controls"
    ),
    "Work offline": {"check": "offline", "explain": "offline", "plan": "plan", "replay": "replay"},
}
_MODULES = {name: module for section in _SECTIONS.values() for name, module in section.items()}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        command: click.Command = getattr(
            import_module(f"evictd.cli.{_MODULES[cmd_name]}"), cmd_name.replace("-", "_")
        )
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in _SECTIONS.items():
            commands = {name: self.get_command(ctx, name) for name in names}
            with formatter.section(title):
                formatter.write_dl(
                    [(f"{name:15}", c.get_short_help_str(60)) for name, c in commands.items() if c]
                )

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except InputError as error:
            click.echo(f"evictd: {printable(str(error))}", err=True)
            ctx.exit(2)


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(package_name="evictd", message="evictd %(version)s")
def cli() -> None:
    """Hold the embedding tables of a training job to one memory budget.

    New here? Try `evictd demo`.
    """


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its own log lines would break the daemon's format
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            # A terminal that cannot show a bar or an accent is no reason to fail.
            reconfigure(errors="replace")
    cli(prog_name="evictd")
