"""What a tensor must be to serve as IDs, offsets or weights, and how to say that it is not."""

import numpy as np
import torch
from torch import Tensor

from evictd_core.errors import InputError
from evictd_worker.tables.native.jit import Ints

INTEGERS = frozenset((torch.int64, torch.int32))


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    return f"an object of type {type(value).__name__}"


def check_integers(what: str, value: object, *, flat: bool) -> Tensor:
    if flat and isinstance(value, Tensor) and value.ndim != 1:
        raise InputError(f"{what} must have one dimension, not be {describe(value)}")
    if not isinstance(value, Tensor) or value.dtype not in INTEGERS:
        raise InputError(f"{what} must be an int64 or int32 tensor, not {describe(value)}")
    return value


def check_weights(what: str, value: object, count: int) -> None:
    if not isinstance(value, Tensor) or not value.is_floating_point() or value.shape != (count,):
        raise InputError(f"{what} must be a floating-point tensor of shape [{count}], not {describe(value)}")


def bad_offsets(what: str, count: int) -> InputError:
    return InputError(f"{what} must start at 0, never fall, and cover exactly the {count} IDs")


def integers(what: str, value: object) -> Ints:
    """A flat int64 array of a tensor's values. It may share the tensor's memory."""
    return np.ascontiguousarray(check_integers(what, value, flat=False).cpu().numpy(), np.int64).reshape(-1)
