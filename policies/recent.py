"""The latest samples of something, from which a quantile is read. A few odd ones move nothing."""

from bisect import bisect_left, insort
from collections import deque
from typing import Self

_REMEMBERED = 128
_GUESSES = 8


class Recent:
    """It starts as guesses, and every second sample pushes one of those out."""

    __slots__ = ("_crowd", "_latest", "ranked", "seen")

    def __init__(self, guess: float) -> None:
        self.ranked = [guess] * _GUESSES
        self.seen = 0
        self._latest = deque(self.ranked)
        self._crowd: Recent | None = None

    def for_newcomer(self) -> Self:
        """Return one that starts from this one's spread, and gives it a single sample back."""
        own, size = type(self)(0.0), len(self.ranked)
        own._latest = deque(self.ranked[-1 - rank * size // _GUESSES] for rank in range(_GUESSES))
        own.ranked, own._crowd = sorted(own._latest), self
        return own

    def add(self, sample: float) -> None:
        if self._crowd and not self.seen:
            self._crowd.add(sample)
        self.seen += 1
        displaces_guess = self.seen <= 2 * _GUESSES and self.seen % 2 == 0
        if displaces_guess or len(self._latest) == _REMEMBERED:
            del self.ranked[bisect_left(self.ranked, self._latest.popleft())]
        self._latest.append(sample)
        insort(self.ranked, sample)

    def quantile(self, share: float) -> float:
        return self.ranked[int(share * len(self.ranked))]
