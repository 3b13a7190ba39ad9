"""Which row shard holds an ID.

IDs are scrambled first, so that patterned ones (all even, or counting up from a base) still spread evenly.
Scrambling is reversible: a shard recovers each ID exactly, and any int64 is a valid one.
"""

import numpy as np
import torch

from evictd_core.errors import InputError

_MULTIPLIER = 0x5851F42D4C957F2D
_INVERSE = np.uint64(pow(_MULTIPLIER, -1, 2**64))


def row_shard(ids: torch.Tensor, shards: int) -> torch.Tensor:
    """The row shard of each ID, as TorchRec's sharders and `load_checkpoint` choose it.

    Code that splits a table by rows itself routes by this, so that its checkpoints load at other sizes.
    """
    if shards < 1:
        raise InputError(f"shards is {shards!r}; use an integer of 1 or more")
    unsigned = scramble(ids.cpu()).numpy().view(np.uint64)
    return torch.from_numpy((unsigned % np.uint64(shards)).view(np.int64)).to(ids.device)


def scramble(ids: torch.Tensor) -> torch.Tensor:
    return _fold(_fold(ids.long()).mul_(_MULTIPLIER))


def _fold(numbers: torch.Tensor) -> torch.Tensor:
    """Mix the high half of each number into its low half. Doing so twice undoes it."""
    return (numbers >> 32).bitwise_and_(0xFFFFFFFF).bitwise_xor_(numbers)


def recover_ids(quotients: torch.Tensor, shard: int, shards: int) -> torch.Tensor:
    """Undo `scramble`, and the unsigned division by `shards` with which TorchRec sends IDs to a shard."""
    mixed = quotients.cpu().numpy().view(np.uint64) * np.uint64(shards)
    mixed += np.uint64(shard)
    mixed ^= mixed >> np.uint64(32)
    mixed *= _INVERSE
    mixed ^= mixed >> np.uint64(32)
    return torch.from_numpy(mixed.view(np.int64))
