"""How long a trainer waits for its first allowance, and whether it may do without. Arguments beat variables."""

import os

from evictd_core.errors import InputError

_START_TIMEOUT = 10.0
_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off", "")


def is_required(given: bool | None) -> bool:
    if given is not None:
        if given not in (True, False):
            raise InputError(f"required is True or False, not {given!r}")
        return given
    text = os.environ.get("EVICTD_REQUIRED", "")
    if (word := text.strip().lower()) not in _ON + _OFF:
        raise InputError(f"EVICTD_REQUIRED: {text!r} is not a switch; write 1 or 0")
    return word in _ON


def seconds_to_wait(given: float | None) -> float:
    if given is not None:
        return given
    text = os.environ.get("EVICTD_START_TIMEOUT", "").strip()
    if not text:
        return _START_TIMEOUT
    if not (text.isascii() and text.replace(".", "", 1).isdigit()):
        raise InputError(f"EVICTD_START_TIMEOUT: {text!r} is not a number of seconds; write one such as 60")
    return float(text)
