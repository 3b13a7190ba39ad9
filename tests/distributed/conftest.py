import pytest

from tests.distributed.ranks import Job


@pytest.fixture(scope="session")
def jobs(tmp_path_factory):
    """A job for each world size from 1 to 4. Its processes start when it is first used."""
    made = {size: Job(size, tmp_path_factory) for size in range(1, 5)}
    yield made
    for job in made.values():
        job.stop()
