"""The arithmetic of adaptive shares: the split of some bytes over miss curves that has the most hits."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
_HALVINGS = 16


@dataclass(frozen=True, kw_only=True)
class Doubt:
    """What is taken off every gain in hits, and added to every loss."""

    deviations: float
    """Standard deviations of the noise in those hits."""
    of_hits: float
    """A fraction of them."""
    toll: float
    """The hits that it is worth to leave all the bytes where they are, since a move evicts trained rows."""


@dataclass(frozen=True)
class Curves:
    """For each table, the hits that it would have at rising shares. Both arrays are indexed [table, point]."""

    shares: Floats
    hits: Floats

    def at(self, shares: Floats) -> Floats:
        """Each table's hits at its own share."""
        tables, last = np.arange(len(shares)), self.shares.shape[1] - 1
        passed = np.count_nonzero(self.shares <= shares[:, None], axis=1)
        left, right = (tables, np.maximum(passed - 1, 0)), (tables, np.minimum(passed, last))
        width = self.shares[right] - self.shares[left]
        slope = (self.hits[right] - self.hits[left]) / np.where(width > 0, width, 1)
        hits: Floats = slope * (shares - self.shares[left]) + self.hits[left]
        return hits

    def best_split(self, total: float, floors: Floats, caps: Floats, tries: int = 2) -> Floats:
        """Put a price on a byte, and let each table buy the share that profits it most.

        The price at which they buy `total` gives the best split. Each table looks along its whole curve, so
        one whose hits all come at once, past a flat stretch, still gets there.
        """
        points, tables = np.column_stack([floors, self.shares]), np.arange(len(floors))
        offers, hits = points.clip(floors[:, None], caps[:, None]), np.column_stack([floors, self.hits])
        np.copyto(hits, self.at(floors)[:, None], where=points <= floors[:, None])
        np.copyto(hits, self.at(caps)[:, None], where=points > caps[:, None])

        def bought(price: float) -> Floats:
            chosen: Floats = offers[tables, (hits - price * offers).argmax(axis=1)]
            return chosen

        dear = float(hits.max()) + 1
        cheap = dear / total * 1e-9
        if bought(cheap).sum() <= total:
            # All that is worth keeping fits, with room to spare.
            return fit(bought(cheap), total, floors, caps)
        for _ in range(_HALVINGS):
            price = (cheap * dear) ** 0.5
            cheap, dear = (price, dear) if bought(price).sum() > total else (cheap, price)
        less, more = bought(dear), bought(cheap)
        between = less + (more - less) * max(0, total - less.sum()) / max(1, more.sum() - less.sum())
        candidates = [fit(between, total, floors, caps)]
        # If the table at the margin stands before a cliff, part of the way is no use: try all of it, and none.
        marginal = tables == (more - less).argmax()
        low, reached, high = (
            np.interp(s[marginal], self.shares[marginal][0], self.hits[marginal][0])
            for s in (less, between, more)
        )
        in_line = low + (high - low) * (between - less)[marginal] / np.maximum((more - less)[marginal], 1)
        if tries and (in_line - reached > 0.05 * (high - low)).all():
            for least, most in (
                (floors, np.where(marginal, less, caps)),
                (np.where(marginal, more, floors), caps),
            ):
                if least.sum() <= total <= most.sum():
                    candidates.append(self.best_split(total, least, most, tries - 1))
        return max(candidates, key=lambda split: self.at(split).sum())


@dataclass(frozen=True)
class SampledCurves(Curves):
    variance: Floats
    """The noise in the hits, summed up to each point."""

    def at_worst(self, shares: Floats, doubt: Doubt) -> Curves:
        """What a move away from `shares` can be relied on to bring."""
        here = shares[:, None]
        hits_here, variance_here = (
            self.at(shares)[:, None],
            Curves(self.shares, self.variance).at(shares)[:, None],
        )
        hits = (
            self.hits
            - doubt.deviations * np.sqrt(np.abs(self.variance - variance_here))
            - doubt.of_hits * np.abs(self.hits - hits_here)
        )
        points, hits = np.hstack([self.shares, here]), np.hstack([hits, hits_here])
        hits -= (
            doubt.toll / 2 * np.abs(points - here) / shares.sum()
        )  # half from the giver, half from the taker
        order = points.argsort(axis=1, kind="stable")
        return Curves(*(np.take_along_axis(values, order, axis=1) for values in (points, hits)))


def fit(weights: Floats, total: float, floors: Floats, caps: Floats) -> Floats:
    """Scale weights to sum to `total`, each within its floor and cap. Bounds that cannot all hold are scaled too."""
    weights = np.maximum(weights / max(weights.sum(), 1e-9), 1e-7)
    # As the scale grows, the sum rises in straight lines, which bend where a table leaves its floor or meets its cap.
    bends = np.concatenate([floors / weights, caps / weights])
    order = bends.argsort()
    slopes = np.concatenate([weights, -weights])[order].cumsum()
    sums = floors.sum() + np.concatenate([[0], (slopes[:-1] * np.diff(bends[order])).cumsum()])
    shares: Floats = np.clip(weights * np.interp(total, sums, bends[order]), floors, caps)
    return shares * (total / max(shares.sum(), 1e-9))
