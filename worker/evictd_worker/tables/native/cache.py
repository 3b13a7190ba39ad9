"""Where compiled kernels are kept.

numba's own cache passes over a folder that it cannot write to, so it would never read what an image was built
with. It also checks a kernel against its own file only, though a kernel holds code and constants from others.
"""

import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numba
from numba.core import caching

_SOURCES = sorted(Path(__file__).parent.parent.rglob("*.py"))
VERSION = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCES))


def _cache_class(place: Any) -> Any:
    class Locator(place):  # type: ignore[misc]
        @classmethod
        def from_function(cls, function: Callable[..., object], file: str) -> Any:
            return cls(function, file)

        def get_source_stamp(self) -> int:
            return VERSION  # Not the file's time, which an image's layers round.

    class Files(caching.CompileResultCacheImpl):  # type: ignore[misc]
        _locator_classes = (Locator,)

    class Cache(caching.FunctionCache):  # type: ignore[misc]
        _impl_class = Files

    return Cache


# Older numbas begin these names with an underscore.
_PLACES = [
    _cache_class(getattr(caching, name, None) or getattr(caching, f"_{name}"))
    for name in (
        "UserProvidedCacheLocator" if numba.config.CACHE_DIR else "InTreeCacheLocator",
        "UserWideCacheLocator",
    )
]


class KernelCache(caching.NullCache):  # type: ignore[misc]
    """`NUMBA_CACHE_DIR` or else the package, and then the user's cache folder. It writes to the first that it can."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._caches = [place(function) for place in _PLACES]
        self.folder: str | None = None
        """Where the kernel was found or put."""

    def load_overload(self, signature: object, context: object) -> object:
        for cache in self._caches:
            try:
                compiled = cache.load_overload(signature, context)
            except Exception:  # A file that a crash or a full disk cut short can fail to unpickle in any way.
                with suppress(OSError):
                    cache.flush()  # Saving reads the index first.
                continue
            if compiled is not None:
                self.folder = cache.cache_path
                return compiled
        return None

    def save_overload(self, signature: object, compiled: object) -> None:
        for cache in self._caches:
            with suppress(OSError, EOFError, UnpicklingError):  # The index may be damaged and read-only.
                cache.save_overload(signature, compiled)
                self.folder = cache.cache_path
                return
