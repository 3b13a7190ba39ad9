"""A second device that lives in host memory.

Like a GPU, it refuses to mix its tensors with the host's or to show their memory, and has its own autograd thread.
It stands in for pinned memory and streams: a copy to the host that does not block holds rubbish until it is waited for.
Setting it up changes torch for good, so it is used only in processes of its own.
"""

from contextlib import nullcontext
from functools import cache

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from evictd_worker.tables.inputs import devices

NAME = "emulated"
aten = torch.ops.aten

_pinned_storages = []
_queued = []
_libraries = []


class Emulated(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=f"{NAME}:0"
        )
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"Emulated({self.held})"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, _, arguments=(), options=None):
        options = dict(options or {})
        if operator is aten.copy_.default:
            return _copy(*arguments, **options)
        tensors = [each for each in tree_leaves((arguments, options)) if isinstance(each, torch.Tensor)]
        if any(not isinstance(each, cls) and each.dim() for each in tensors):
            raise RuntimeError(f"{operator} expected all tensors to be on the same device")
        leaves = options.get("device") is not None and torch.device(options["device"]).type == "cpu"
        if "device" in options:
            options["device"] = torch.device("cpu")
        held_arguments, held_options = tree_map_only(cls, lambda each: each.held, (arguments, options))
        results = operator(*held_arguments, **held_options)
        given = {
            id(each.held): each for each in tensors if isinstance(each, cls) and operator._schema.is_mutable
        }
        return (
            results
            if leaves
            else tree_map_only(torch.Tensor, lambda held: given.get(id(held), cls(held)), results)
        )


def _copy(target, source, non_blocking=False):
    on_host = [each for each in (target, source) if not isinstance(each, Emulated)]
    if non_blocking and on_host and not is_pinned(on_host[0]):
        raise RuntimeError("a copy that must not block needs pinned memory")
    if non_blocking and not isinstance(target, Emulated):
        target.fill_(101)
        _queued.append((target, source.held.clone()))
    else:
        getattr(target, "held", target).copy_(getattr(source, "held", source))
    return target


def is_pinned(tensor):
    return any(tensor.untyped_storage().data_ptr() == each.data_ptr() for each in _pinned_storages)


def _pinned(count, dtype):
    tensor = torch.empty(count, dtype=dtype, device="cpu")
    _pinned_storages.append(tensor.untyped_storage())
    return tensor


def _mark_stream(_):
    before = _queued[:]
    _queued.clear()
    return lambda: [target.copy_(source) for target, source in before]


class _Backend(_DummyBackendModule):
    """torch's checkpoint writer asks any device for its streams."""

    def current_stream(self):
        return self

    def stream(self, _):
        return nullcontext()

    def synchronize(self):
        _mark_stream(None)()


@cache
def set_up():
    _setup_privateuseone_for_python_backend(NAME, _Backend())
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    for factory in (
        aten.empty.memory_format,
        aten.empty_strided.default,
        aten.arange.default,
        aten.arange.start_step,
    ):

        def make(*arguments, factory=factory, **options):
            return Emulated(
                factory(*arguments, **options | {"device": torch.device("cpu"), "pin_memory": False})
            )

        library.impl(factory, make, "PrivateUse1")
    library.impl(
        "_copy_from", lambda source, target, non_blocking=False: _copy(target, source), "PrivateUse1"
    )
    devices._can_pin, devices._pinned, devices._mark_stream = lambda _: True, _pinned, _mark_stream
    return torch.device(NAME, 0)
