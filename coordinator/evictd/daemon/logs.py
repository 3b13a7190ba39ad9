"""The daemon's log: one line for each event, as JSON for collectors or as text for a terminal."""

import json
import logging
import sys
from collections.abc import Mapping
from datetime import UTC, datetime

from evictd_core.errors import printable

_logger = logging.getLogger("evictd")


def log(level: int, event: str, fields: Mapping[str, object]) -> None:
    # Whoever started the daemon on port 0 learns its address from that one line, so no level hides it.
    if _logger.isEnabledFor(level) or event == "listening":
        _logger.handle(
            _logger.makeRecord(_logger.name, level, "", 0, event, (), None, extra={"fields": fields})
        )


def set_log_level(level: str) -> None:
    _logger.setLevel(level.upper())


def set_up_logging(log_format: str, level: str) -> None:
    as_json = log_format == "json" or (log_format == "auto" and not sys.stderr.isatty())
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json=as_json))
    handler.addFilter(_is_an_event)
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    set_log_level(level)


def _is_an_event(record: logging.LogRecord) -> bool:
    """gRPC logs an error, with a traceback, when a caller hangs up in the middle of its answer."""
    return not (record.exc_info and type(record.exc_info[1]).__name__ == "ExecuteBatchError")


class _Formatter(logging.Formatter):
    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        fields = dict(getattr(record, "fields", {}))
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        time, level = datetime.fromtimestamp(record.created, UTC), record.levelname.lower()
        if self._as_json:
            stamp = time.isoformat(timespec="milliseconds")
            return json.dumps({"time": stamp, "level": level, "event": record.getMessage(), **fields})
        pairs = "".join(f" {key}={json.dumps(value, ensure_ascii=False)}" for key, value in fields.items())
        return printable(f"{time.astimezone():%H:%M:%S} {level:<7} {record.getMessage()}{pairs}")
