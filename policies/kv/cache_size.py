"""How many tokens a replica's prefix cache holds, going by the hits that its engine reports.

It is first taken to be the pool. A tier in host memory makes it larger, other traffic smaller.
A context's depth is the smallest cache that would have kept it until its next turn.
"""

import math

_TIER_FROM = 1.25  # Pools. Nearer than that, a hit may only show that tokens were misjudged.
_SHRINK = 0.95


class CacheSize:
    def __init__(self) -> None:
        self.pools = 1.0
        self.missed_at = math.inf  # The shallowest miss.
        self.is_probed = False  # A prompt has been let past its end, since the last hit there.

    def hit(self, depth: float) -> None:
        """Take a hit on a context that was thought to be evicted."""
        self.is_probed = False
        if depth > max(self.missed_at, _TIER_FROM):
            self.missed_at = math.inf
        guess = (depth + min(self.missed_at, 3 * depth)) / 2 if depth > _TIER_FROM else depth
        self.pools = max(self.pools, guess)

    def miss(self, depth: float) -> None:
        """One miss inside the pool may have other causes, so it only counts a little."""
        if depth > self.pools / 2:
            self.missed_at = min(self.missed_at, depth)
            if depth < self.pools:
                self.pools = max(min(1.0, self.pools) * _SHRINK, depth * _SHRINK)
