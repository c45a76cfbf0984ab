"""A histogram cheap enough to update for every token: no lock, no label lookup."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate


class Histogram:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = tuple(map(float, bounds))
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


def quantile(bounds: Sequence[float], counts: Sequence[int], share: float) -> float | None:
    """Interpolate within a bucket, as Prometheus does. None if nothing was counted."""
    running = list(accumulate(counts))
    if not running[-1]:
        return None
    rank = share * running[-1]
    index = bisect_left(running, rank)
    if index == len(bounds):
        return bounds[-1]
    lower = bounds[index - 1] if index else 0.0
    return bounds[index] - (bounds[index] - lower) * (running[index] - rank) / counts[index]
