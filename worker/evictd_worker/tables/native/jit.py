"""How kernels are compiled.

Kernels hold no lock and check no bounds: their callers validate. Each is compiled once, for the types that its
annotations give, so dtype, policy and optimizer are run-time arguments and nothing is left to compile later.
"""

import inspect
import threading
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, ParamSpec, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

from evictd_worker.tables.native.cache import VERSION, KernelCache

Array: TypeAlias = NDArray[Any]
Scalar: TypeAlias = Any
"""A machine number, pointer or record inside a kernel."""

# A kernel's arrays are flat and contiguous. Annotate one of records with their dtype in the same way.
Ints: TypeAlias = Annotated[Array, np.dtype(np.int64)]
Floats: TypeAlias = Annotated[Array, np.dtype(np.float32)]
Flags: TypeAlias = Annotated[Array, np.dtype(np.bool_)]

_P = ParamSpec("_P")
_R = TypeVar("_R")

_SCALARS = {int: numba.int64, float: numba.float64, bool: numba.boolean}
_compile = partial(
    numba.njit,
    error_model="numpy",
    fastmath={"reassoc", "contract", "nsz"},
    no_cfunc_wrapper=True,
    _nrt=False,
)
_kernels: list[Any] = []
_compiling = threading.Lock()


def kernel(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """A function that Python calls. It releases the GIL, and is cached on disk where possible."""
    function.__qualname__ += f"_{VERSION:08x}"  # Two versions that share a cache folder never share a file.
    compiled = _compile(function, nogil=True)
    compiled._cache = KernelCache(function)
    _kernels.append(compiled)
    return cast(Callable[_P, _R], compiled)


def inline(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """A function that only kernels call."""
    return cast(Callable[_P, _R], _compile(function, forceinline=True, no_cpython_wrapper=True))


def compile_kernels() -> list[str | None]:
    """Load or compile every kernel, and forbid any more compiling. Returns the folder that holds each."""
    with _compiling:
        for each in _kernels:
            if not each.overloads:
                parameters = inspect.signature(each.py_func).parameters.values()
                each.compile(tuple(_numba_type(parameter.annotation) for parameter in parameters))
            each.disable_compile()
    return [each._cache.folder for each in _kernels]


def _numba_type(hint: Any) -> Any:
    return _SCALARS.get(hint) or numba.from_dtype(hint.__metadata__[0])[::1]


def record(**fields: Any) -> np.dtype[np.void]:
    """The dtype of a C struct. A field's type `int` stands for int64."""
    return np.dtype(list(fields.items()), align=True)
