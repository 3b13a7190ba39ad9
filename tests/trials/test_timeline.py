from evictd.trials.timeline import Timeline


def test_a_long_run_keeps_few_samples_with_its_peak_trough_and_end():
    timeline = Timeline()
    for step in range(1, 20_002):
        timeline.add({"a": {7_777: 900, 12_345: 1}.get(step, 100 + step % 50), "b": 10})
    samples = timeline.samples()
    assert len(samples) <= 513
    assert {(7_777, 910), (12_345, 11), (20_001, 111)} <= {(sample.step, sample.total) for sample in samples}
    assert samples == sorted(samples)
    assert timeline.peak == 910
