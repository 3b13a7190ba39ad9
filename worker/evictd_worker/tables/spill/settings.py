"""Where a TBE spills, and when it gives up on that disk."""

import os
from dataclasses import KW_ONLY, dataclass
from typing import TypeAlias

from evictd_core.errors import InputError
from evictd_worker.tables.config import check_number


@dataclass(frozen=True)
class Spill:
    """What `DynamicTBE(spill=)` takes when a bare folder is not enough.

    Args:
        folder: On a local disk. It is made if it is missing, and other jobs may share it.
        min_free: The part of the disk that stays free. Past it, evicted rows are dropped. Merges need that room.
        timeout: The seconds that training waits for one read or write. Past it, the rows concerned are dropped,
            and the disk is left alone for at least as long again. Making a TBE and ending the process do wait for it.
    """

    folder: str | os.PathLike[str]
    _: KW_ONLY
    min_free: float = 0.1
    timeout: float = 20.0

    def __post_init__(self) -> None:
        folder = os.fspath(self.folder) if isinstance(self.folder, str | os.PathLike) else None
        if not isinstance(folder, str) or not folder or "\0" in folder:
            raise InputError(f"spill is {self.folder!r:.80}; give the path of a folder on a local disk")
        check_number("spill", "min_free", self.min_free, zero=True, most=1)
        check_number("spill", "timeout", self.timeout, zero=False, most=86_400)
        object.__setattr__(self, "folder", os.path.abspath(os.path.expanduser(folder)))  # noqa: PTH100, PTH111


SpillTo: TypeAlias = Spill | str | os.PathLike[str] | None


def as_settings(spill: SpillTo) -> Spill | None:
    return spill if spill is None or isinstance(spill, Spill) else Spill(spill)
