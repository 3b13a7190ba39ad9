"""The device under test, and a count of the copies to and from it."""

import os

import torch
from torch.utils._python_dispatch import TorchDispatchMode

ON_GPUS = os.environ.get("EVICTD_TEST_DEVICE") == "cuda"
aten = torch.ops.aten


def device():
    """This rank's."""
    if ON_GPUS:
        torch.cuda.set_device(int(os.environ.get("RANK", 0)) % torch.cuda.device_count())
        return torch.device("cuda", torch.cuda.current_device())
    from tests.devices import emulated

    return emulated.set_up()


class Copies(TorchDispatchMode):
    """Notes, for each copy between host and device, whether it blocks. Autograd's threads inherit it."""

    def __init__(self):
        super().__init__()
        self.to_host, self.to_device = [], []

    def __torch_dispatch__(self, operator, _, arguments=(), options=None):
        options = options or {}
        result = operator(*arguments, **options)
        if operator is aten._to_copy.default:
            self._note(arguments[0], result.is_cpu, options.get("non_blocking"))
        elif operator is aten.copy_.default:
            self._note(arguments[1], result.is_cpu, options.get("non_blocking") or any(arguments[2:]))
        elif operator is aten._local_scalar_dense.default:
            self._note(arguments[0], True, False)
        return result

    def _note(self, source, arrives_on_host, non_blocking):
        if source.is_cpu != arrives_on_host:
            (self.to_host if arrives_on_host else self.to_device).append(
                "queued" if non_blocking else "blocking"
            )

    @property
    def counts(self):
        return len(self.to_host), len(self.to_device)
