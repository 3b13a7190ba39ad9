"""Reading users' event logs: file → cells → IDs, labels and times → an `EventFile` in time order."""

from evictd.trials.logs.names import split_names
from evictd.trials.logs.reader import Log, read_log

__all__ = ["Log", "read_log", "split_names"]
