"""These tests run on the emulated device, or on real GPUs if EVICTD_TEST_DEVICE is "cuda"."""

import pytest
import torch

from tests.devices.copies import ON_GPUS, device
from tests.distributed.ranks import Job


@pytest.fixture(scope="package")
def jobs(tmp_path_factory):
    """Jobs of one and two ranks. Two ranks share a GPU over gloo, unless there is one for each."""
    if ON_GPUS and not torch.cuda.is_available():
        pytest.fail("EVICTD_TEST_DEVICE is cuda, but torch finds no GPU", pytrace=False)
    backend = "cpu:gloo,cuda:nccl" if ON_GPUS and torch.cuda.device_count() > 1 else "gloo"
    made = {size: Job(size, tmp_path_factory, backend=backend, prepare=device) for size in (1, 2)}
    yield made
    for job in made.values():
        job.stop()
