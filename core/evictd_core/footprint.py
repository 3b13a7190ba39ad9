"""The memory picture of one rank, apart from its dynamic tables."""

from dataclasses import dataclass

DEFAULT_RESERVED = 0.15
"""The fraction of each tier that is kept free of everything that evictd accounts for."""


@dataclass(frozen=True, kw_only=True)
class TierUse:
    """Bytes that a rank needs in one tier, HBM or DDR."""

    static: int = 0
    dense: int = 0
    kjt: int = 0

    @property
    def total(self) -> int:
        return self.static + self.dense + self.kjt


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """Static tables, dense layers and sparse inputs of a rank, by tier. Dynamic tables come on top, in DDR."""

    ddr: TierUse = TierUse()
    hbm: TierUse = TierUse()
    hbm_total: int = 0
    """The memory of the rank's GPU; 0 on a CPU rank."""


@dataclass(frozen=True, kw_only=True)
class HostMemory:
    """The DDR of a host or container, which all of its ranks share."""

    total: int
    free: int


def usable(total: int, reserved: float = DEFAULT_RESERVED) -> int:
    """The part of a tier that a job may fill."""
    return int(total * (1 - reserved))
