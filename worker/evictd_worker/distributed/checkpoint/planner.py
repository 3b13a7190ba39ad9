"""For trainers that call `torch.distributed.checkpoint.load` themselves."""

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, create_default_local_load_plan
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem

from evictd_core.errors import InputError
from evictd_worker.tables.saving import bundles
from evictd_worker.tables.saving.state_dicts import load_bundle, maker_of


class DynamicLoadPlanner(DefaultLoadPlanner):
    """The library loads into tensors of the right size, and a dynamic table's is known only to the checkpoint.

    It loads what `torch.distributed.checkpoint.save` stored, under the same sharding. For any other, and without a
    second copy of the tables, use `load_checkpoint`.
    """

    def create_local_plan(self) -> LoadPlan:
        assert self.metadata is not None
        for key in filter(bundles.KEY.fullmatch, self.state_dict):
            stored = self.metadata.state_dict_metadata.get(key)
            if isinstance(stored, TensorStorageMetadata):
                self.state_dict[key].set_(torch.empty(stored.size, dtype=torch.uint8, device="cpu"))
            elif not self.allow_partial_load:
                raise InputError(
                    f"the checkpoint has no {key!r}. If it is of another sharding, or was written by save_checkpoint "
                    "or evictd 0.1.0, open it with evictd_worker.distributed.load_checkpoint"
                )
        return create_default_local_load_plan(self.state_dict, self.metadata, not self.allow_partial_load)

    def commit_tensor(self, read_item: ReadItem, tensor: torch.Tensor) -> None:
        """Parameters are loaded in place, since a state dict shares their memory. Rows must not stay behind."""
        bundle = self.state_dict[read_item.dest_index.fqn]
        if tbe := maker_of(bundle):
            load_bundle(tbe, bundle)
