"""Draws memory.svg from a real run of the demo on MovieLens. Takes about 20 seconds.

python docs/images/draw_memory.py ml-latest-small/ratings.csv
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from evictd.trials import charts
from evictd.trials.demo.model import BATCH_SIZE
from evictd.trials.demo.run import own_daemon, train
from evictd.trials.logs import read_log

TARGET = 256 * 1024


class UnlimitedTwin:
    """Watches the run for the bytes of the model that evicts nothing."""

    def __init__(self):
        self.points = [(0, 0)]

    def advanced(self, progress, status):
        self.points.append((progress["events"], progress["bytes_without_eviction"]))

    def evicted(self, decision):
        pass


def main(ratings):
    twin = UnlimitedTwin()
    with TemporaryDirectory() as folder, own_daemon(TARGET, Path(folder)) as daemon:
        columns = {"id_columns": ["userId", "movieId"], "label_column": "rating", "time_column": "timestamp"}
        events = read_log(ratings, Path(folder), **columns).events
        outcome = train(daemon, events, Path(folder), twin)

    held = [
        (min(sample.step * BATCH_SIZE, events.events), sample.total) for sample in outcome.timeline.samples()
    ]
    across = charts.count_axis("MovieLens ratings, in time order", events.events)
    lines = [
        charts.Series(name="without eviction", points=twin.points, colour=charts.COLOURS[1]),
        charts.Series(name="with evictd", points=held, colour=charts.COLOURS[0]),
        charts.level("target", TARGET, across, charts.GREY),
        charts.level("ceiling", outcome.status.ceiling, across, charts.RED),
    ]
    memory = charts.bytes_axis("memory", outcome.progress["bytes_without_eviction"])
    picture = charts.line_chart(
        "The embedding tables of two trainers, under one budget", across, memory, lines
    )
    Path(__file__).with_name("memory.svg").write_text(picture, encoding="utf-8")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
