"""What 16-bit and 8-bit rows cost in a train step, beside float32. Takes about three minutes."""

import torch

from benchmarks.tables_report import compare, heading
from benchmarks.tables_speed import dynamic_tbe
from benchmarks.turns import step_milliseconds

TARGETS = {torch.int8: 0.7, torch.bfloat16: None}


def in_each_dtype(tables, dim):
    return [dynamic_tbe(tables, dim, dtype) for dtype in (torch.float32, *TARGETS)]


if __name__ == "__main__":
    for threads in (1, 2):
        torch.set_num_threads(threads)
        heading(f"{threads} thread{'s' * (threads > 1)}", "narrow", "float32")
        for shape, (wide, *narrow) in step_milliseconds(in_each_dtype):
            for (dtype, target), own in zip(TARGETS.items(), narrow, strict=True):
                compare(f"{shape}, {dtype}", 1e3 / own, 1e3 / wide, "steps/s", at_least=target)
