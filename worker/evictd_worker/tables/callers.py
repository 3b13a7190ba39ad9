"""What the code that lists a model's parameters is about to do with them.

torch tells a module nothing of that, and rows are no parameters. So the caller's frame is the only sign.
"""

import dis
import sys
from collections.abc import Iterator
from functools import lru_cache
from inspect import isfunction
from types import CodeType, FrameType

_LISTING = {"named_modules", "_named_members", "_named_parameters", "named_parameters", "parameters"}
_LOOP_WITHIN = 4
"""Instructions from the call that makes a list to the loop over it."""


def who_lists() -> FrameType | None:
    """Call it where a module lists its modules or parameters. It finds the function that asked for them."""
    return next((frame for frame in _frames(sys._getframe(1)) if frame.f_code.co_name not in _LISTING), None)


def is_called_from(*functions: str) -> bool:
    """By their qualified names."""
    return any(frame.f_code.co_qualname in functions for frame in _frames(sys._getframe(1)))


def is_stepped_by_a_scaler() -> bool:
    """One that is switched off, or whose scale is 1, changes no gradient."""
    return scale_of_the_step() != 1


def scale_of_the_step() -> float:
    """That of the `GradScaler` which is stepping an optimizer, or 1."""
    steps = (frame for frame in _frames(sys._getframe(1)) if frame.f_code.co_qualname == "GradScaler.step")
    return next((frame.f_locals["self"].get_scale() for frame in steps), 1.0)


def sets_flags(lister: FrameType) -> bool:
    """Whether it is in a loop that sets `requires_grad`, as `Module.requires_grad_` is."""
    return lister.f_code.co_name != "zero_grad" and _loop_sets_flags(lister.f_code, lister.f_lasti)


def torchs_clipping(lister: FrameType) -> FrameType | None:
    """The frame of `clip_grad_norm_` or its kin, if that is who lists."""
    frame = _outside_comprehensions(lister)
    is_torchs = frame.f_globals.get("__name__") == "torch.nn.utils.clip_grad"
    return frame if is_torchs else None


def clips(lister: FrameType) -> bool:
    """Also if it makes a list, and names one of those functions."""
    frame = _outside_comprehensions(lister)
    names = frame.f_code.co_names
    known_as = [*names, *(each.__name__ for each in map(frame.f_globals.get, names) if isfunction(each))]
    return bool(torchs_clipping(lister)) or not {"clip_grad_norm_", "clip_grad_value_"}.isdisjoint(known_as)


@lru_cache(256)
def _loop_sets_flags(code: CodeType, offset: int) -> bool:
    instructions = [each for each in dis.get_instructions(code) if each.offset >= offset]
    loop = next((each for each in instructions[:_LOOP_WITHIN] if each.opname == "FOR_ITER"), None)
    return any(
        each.argval == "requires_grad_" or (each.opname, each.argval) == ("STORE_ATTR", "requires_grad")
        for each in instructions
        if loop and loop.offset < each.offset < loop.argval
    )


def _outside_comprehensions(frame: FrameType) -> FrameType:
    return next(
        (each for each in _frames(frame) if each.f_code.co_name not in ("<listcomp>", "<genexpr>")), frame
    )


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back
