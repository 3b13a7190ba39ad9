"""Keeping lookups out of traces. A tracer cannot see the kernels, and would record the example's rows as constants."""

import inspect
import traceback
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch.fx import _symbolic_trace

from evictd_core.errors import InputError

_Call = TypeVar("_Call", bound=Callable[..., Any])

REFUSAL = (
    "a live table cannot be traced, scripted or exported, since its lookups are no torch operators; "
    "load its rows into a ServingTBE, and use the module that its freeze() returns"
)

_mode, _KEYS = torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey
_FAKE, _PROXY = _KEYS.FAKE, _KEYS.PROXY
# A whole-graph capture fails at the break in the graph, and quotes this. torch 2.6 takes no reason.
_REASON = {"reason": REFUSAL} if "reason" in inspect.signature(torch.compiler.disable).parameters else {}


def untraced(call: _Call) -> _Call:
    """To `torch.compile` the call is a break in the graph. Under any other tracer it is refused."""

    @wraps(call)
    def checked(*arguments: Any, **options: Any) -> Any:
        if torch._C._is_tracing() or _mode(_FAKE) or _mode(_PROXY) or _inside_fx():
            raise InputError(REFUSAL)
        return call(*arguments, **options)

    return cast(_Call, torch.compiler.disable(checked, **_REASON))


def _inside_fx() -> bool:
    """Its flag is the whole process's, and another thread may be tracing something else."""
    return _symbolic_trace._is_fx_tracing_flag and any(
        frame.f_code.co_name == "trace" and frame.f_globals is vars(_symbolic_trace)
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
