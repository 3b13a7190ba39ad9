"""Reading users' event logs: file → cells → IDs, labels and times → an `EventFile` in time order.

A header is within the first 101 lines, and `userId`, `USER_ID` and `User id` are one name. Titles, blank rows, repeated
headers, comments and a last row of totals are left out. `1200`, `1200.0` and `"1,200"` are one ID, but `007` is not
`7`. What can be read two ways is refused: a rounded ID, a label such as `1,234`, or dates whose order depends on
whether the day comes first. So are workbooks, pipes, and rows of over 131,072 characters.
"""

from evictd.trials.logs.names import split_names
from evictd.trials.logs.reader import Log, read_log

__all__ = ["Log", "read_log", "split_names"]
