"""Working out from a model what its rank needs besides the dynamic tables."""

import sys
from collections.abc import Iterable, Iterator, Mapping

import torch
import torch.distributed as dist

from evictd_core import accounting
from evictd_core.accounting import Feature
from evictd_core.errors import InputError
from evictd_core.footprint import Footprint
from evictd_worker.inventory import Inventory
from evictd_worker.tables import DynamicTBE


def estimate_footprint(
    model: torch.nn.Module, batch_size: int, *, pooling_factors: Mapping[str, float] | None = None
) -> Footprint:
    """This rank's static tables, dense layers and sparse inputs, for the agent's `footprint`.

    Call it once the model is sharded and on its device. `batch_size` is one rank's. `pooling_factors` gives
    the average number of IDs in a bag of each feature, where that is not 1. The tables of TorchRec's collections
    are static tables, and every other parameter is dense.
    """
    factors = dict(pooling_factors or {})
    if isinstance(batch_size, bool) or not isinstance(batch_size, int) or batch_size < 1:
        raise InputError(f"batch_size is {batch_size!r}; use an integer of 1 or more")
    for name, factor in factors.items():
        if not isinstance(factor, int | float) or not 0 <= factor < float("inf"):
            raise InputError(f"the pooling factor of {name!r} is {factor!r}; use a number of 0 or more")

    rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    found = Inventory(
        lambda name: Feature(batch_size=batch_size, pooling_factor=factors.get(name, 1.0)), rank
    )
    _visit(model, found, set())
    if unknown := factors.keys() - found.features:
        raise InputError(
            f"pooling_factors has {min(unknown)!r}, but the model's features are {sorted(found.features)}"
        )

    parameters = {tensor for module in found.dense for tensor in module._parameters.values()}
    buffers = {tensor for module in found.dense for tensor in module._buffers.values()}
    device = getattr(model, "device", None) or next((tensor.device for tensor in model.parameters()), "cpu")
    on_gpu = torch.device(device).type == "cuda"
    return accounting.rank_footprints(
        found.tables,
        world_size=world_size,
        dense=accounting.dense_bytes(sum(_sizes(parameters)), sum(_sizes(buffers))),
        kjt=accounting.kjt_bytes(map(found.feature, sorted(found.features))),
        hbm_total=torch.cuda.get_device_properties(device).total_memory if on_gpu else 0,
    )[rank]


def _visit(module: torch.nn.Module, found: Inventory, seen: set[torch.nn.Module]) -> None:
    if module in seen:
        return
    seen.add(module)
    if isinstance(module, DynamicTBE):
        found.features.update(feature for table in module.tables.values() for feature in table.features)
        return
    if sys.modules.get("torchrec"):  # else the model can hold nothing of TorchRec's
        from evictd_worker.torchrec.inventory import add_collection

        if add_collection(module, found):
            return
    found.dense.append(module)
    for child in module.children():
        _visit(child, found, seen)


def _sizes(tensors: Iterable[torch.Tensor | None]) -> Iterator[int]:
    for tensor in tensors:
        if tensor is not None and not torch.nn.parameter.is_lazy(tensor):
            local = tensor.to_local() if hasattr(tensor, "to_local") else tensor  # FSDP's part of it
            yield local.numel() * local.element_size()
