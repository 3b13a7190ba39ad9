"""The options of every command that calls a running daemon."""

import functools
from collections.abc import Callable
from typing import Any

import click

from evictd.client import Client
from evictd_proto.channel import DEFAULT_ADDRESS, Credentials

_FILES = {
    "token_file": "A token to present.",
    "tls_ca": "Use TLS, and trust this authority.",
    "client_cert": "A certificate for mutual TLS.",
    "client_key": "Its key.",
}


def with_client(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options, and passes the command a `Client` as its first argument."""

    @functools.wraps(command)
    def connected(address: str, **options: Any) -> None:
        credentials = Credentials(**{name: options.pop(name) for name in _FILES})
        with Client(address, credentials) as client:
            command(client, **options)

    decorated: Callable[..., None] = connected
    for name, meaning in reversed(_FILES.items()):
        flag, variable = f"--{name.replace('_', '-')}", f"EVICTD_{name.upper()}"
        decorated = click.option(flag, metavar="FILE", envvar=variable, show_envvar=True, help=meaning)(
            decorated
        )
    return click.option(
        "--address",
        metavar="ADDRESS",
        default=DEFAULT_ADDRESS,
        envvar="EVICTD_ADDRESS",
        show_default=True,
        show_envvar=True,
        help="The daemon, as HOST:PORT or unix:PATH.",
    )(decorated)
