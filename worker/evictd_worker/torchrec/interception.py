"""Whether a user's code stands in the way of a TBE's calls.

The adapters hand a whole batch to the engine, past `forward` and `jagged`. They may do so only where nobody could tell.
"""

from torch import nn
from torch.nn.modules import module as all_modules

from evictd_worker.tables import DynamicTBE

_OWN = {name: getattr(DynamicTBE, name) for name in ("__call__", "forward", "jagged", "add_scores")}


def is_intercepted(tbe: nn.Module, *methods: str) -> bool:
    """Whether calling it runs a hook, or its `forward` or one of these methods has been replaced."""
    return bool(
        tbe._forward_pre_hooks
        or tbe._forward_hooks
        or tbe._backward_pre_hooks
        or tbe._backward_hooks
        or all_modules._global_forward_pre_hooks
        or all_modules._global_forward_hooks
        or all_modules._global_backward_pre_hooks
        or all_modules._global_backward_hooks
    ) or any(
        getattr(getattr(tbe, name), "__func__", None) is not _OWN[name]
        for name in ("__call__", "forward", *methods)
    )
