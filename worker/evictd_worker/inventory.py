"""What a walk through a model finds, for `estimate_footprint`."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from evictd_core.accounting import Feature, StaticTable


@dataclass
class Inventory:
    """What was found in a model. Shards are numbered by their rank in the job."""

    feature: Callable[[str], Feature]
    rank: int
    features: set[str] = field(default_factory=set)
    tables: list[StaticTable] = field(default_factory=list)
    dense: list[torch.nn.Module] = field(default_factory=list)
