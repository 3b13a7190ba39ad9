"""A model's two halves: its dynamic tables, and its ordinary state."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from evictd_core.errors import InputError
from evictd_worker.tables.saving.state_dicts import HoldsRows, rows_left_out

MODEL = "model"
"""The key under which a checkpoint has it."""


def tbes_of(model: nn.Module) -> list[HoldsRows]:
    return [module for module in model.modules() if isinstance(module, HoldsRows)]


def check(model: nn.Module, extra: Mapping[str, Any]) -> None:
    if not isinstance(extra, Mapping):
        raise InputError(
            f"extra is a {type(extra).__name__}; give a dict, such as {{'optimizer': optimizer}}"
        )
    if MODEL in extra:
        raise InputError(f'extra has the key "{MODEL}", which is taken')
    seen = set()
    for name in (name for tbe in tbes_of(model) for name in tbe._tables):
        if name in seen:
            raise InputError(
                f"the model has two dynamic tables called {name!r}; give a second model in extra"
            )
        seen.add(name)


def unwrapped(model: nn.Module) -> nn.Module:
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model


def ordinary_state(model: nn.Module) -> dict[str, Any]:
    with rows_left_out(tbes_of(model)):
        return unwrapped(model).state_dict()
