"""Waiting on conditions."""

import time


def wait_until(condition, what, timeout=30):
    """Poll until `condition()` is truthy, and return that value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.01)
    return value


def step_until(agent, condition, what, timeout=30):
    """The same, for what can happen only at a training step."""
    return wait_until(lambda: agent.step() or condition(), what, timeout)
