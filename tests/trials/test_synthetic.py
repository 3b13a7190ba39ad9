import numpy as np

from evictd.trials.synthetic import drifting_events


def stream(folder, seed):
    (events,) = drifting_events(folder, events=50_000, seed=seed).batches(50_000)
    return events


def test_a_seed_fixes_the_stream(tmp_path):
    first, again, other = (stream(tmp_path, seed) for seed in (1, 1, 2))
    assert np.array_equal(first.ids["item"], again.ids["item"])
    assert np.array_equal(first.labels, again.labels)
    assert not np.array_equal(first.labels, other.labels)


def test_ids_recur_for_a_while_and_then_fade(tmp_path):
    for ids in stream(tmp_path, 0).ids.values():
        start, next_, end = ids[:2000], ids[2000:4000], ids[-2000:]
        assert np.isin(next_, start).mean() > 0.4
        assert np.isin(end, start).mean() < 0.1
