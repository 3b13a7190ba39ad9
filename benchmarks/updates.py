"""What `update="step"` costs beside the fused update. Takes about a minute.

Both call the optimizer's `step()` and `zero_grad()` after each backward pass.
"""

import torch

from benchmarks.tables_report import compare, heading
from benchmarks.tables_speed import dynamic_tbe
from benchmarks.turns import step_milliseconds


def both(tables, dim):
    return [dynamic_tbe(tables, dim, update=update) for update in ("step", "backward")]


def step(tbe):
    tbe.optimizer.step()
    tbe.optimizer.zero_grad()


if __name__ == "__main__":
    for threads in (1, 2):
        torch.set_num_threads(threads)
        heading(f"{threads} thread{'s' * (threads > 1)}", "step", "backward")
        for shape, (waiting, fused) in step_milliseconds(both, step):
            compare(shape, waiting, fused, "ms", at_most=1.15)
