"""From a caller's tensors to a checked `Request` in host memory, and from host memory to the caller's device."""

from evictd_worker.tables.inputs.checks import describe, integers
from evictd_worker.tables.inputs.forms import Input
from evictd_worker.tables.inputs.request import Request
from evictd_worker.tables.inputs.router import Router

__all__ = ["Input", "Request", "Router", "describe", "integers"]
