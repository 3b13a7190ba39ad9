"""Intervals in seconds. They stretch with the job, so that the daemon's load levels off."""

from evictd_core.timing import silence


class Timing:
    def __init__(self, world_size: int) -> None:
        self.heartbeat = max(1.0, world_size / 1000)
        self.silence = silence(self.heartbeat)
        self.min_interval = max(0.1, world_size // 2 / 1000)
        """The least time between two reports of a worker that only tell of growth."""
        self.stats_interval = max(1.0, world_size / 50)
        self.tuning_gap = min(1.0, max(0.02, world_size / 50))
        """The least time between two moves of the shares."""
        self.pass_gap = world_size // 32 * 0.0016
        """The least time between two passes over all workers."""
