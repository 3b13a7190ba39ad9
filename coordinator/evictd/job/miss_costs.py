"""What a miss costs the model in each table, from the workers' samples of rows w and their gradients g.

Without its row a lookup would lose about −g·w + c (g·w)² / 2. The second term says how much the row moves the model,
and the first takes off the part of that which is noise. For a log loss as it stands c is 1, but a loss may be scaled by
anything. So c is chosen to give the most telling table the size of g·w that such tables have under a plain log loss,
and then no scale changes the result.
"""

import numpy as np

from evictd.job.splitting import Floats

USUAL_PRODUCT = 0.4
"""That size, as a root mean square. One too large only counts noise as use, while one too small starves useful rows."""
LEAST_COST = 0.01
"""As a part of the average. A table whose misses cost nothing still gets the bytes that save a great many."""
_PRIOR_SAMPLES = 16
"""Each table starts as if so many samples had shown the average cost, and goes back to that as its own fade."""


def relative_costs(
    samples: Floats, first_order: Floats, second_order: Floats, misses: Floats
) -> Floats | None:
    """From each table's sums: its cost as a multiple of that of the job's average miss. None if nothing is known."""
    first, second = np.array([first_order, np.maximum(second_order, 0)]) / np.maximum(samples, 1e-9)
    trust = samples / (samples + _PRIOR_SAMPLES)
    if not (largest := np.sqrt((second * trust).max(initial=0))):
        return None
    first, second = first / largest * USUAL_PRODUCT, second / largest**2 * USUAL_PRODUCT**2
    # The first term's variance is second ÷ samples. It counts as far as it can be told from that.
    certainty = second * samples / (second * samples + 4)
    costs = np.maximum(second / 2 + certainty * first, second / 20)
    costs = trust * costs + (1 - trust) * np.average(costs, weights=trust)
    relative: Floats = np.maximum(costs / np.average(costs, weights=misses + 1e-9), LEAST_COST)
    return relative
