"""How far under a target to aim, given the misses that were seen."""

from typing import NamedTuple


class Tuning(NamedTuple):
    """Shares of the target. The aim holds still where the hits make up for the misses."""

    lowest: float
    highest: float
    after_miss: float
    after_hit: float


# Aiming low on first tokens costs little, since under overload others are waiting.
FIRST_TOKEN = Tuning(lowest=0.5, highest=0.97, after_miss=-0.1, after_hit=0.001)
TIME_PER_TOKEN = Tuning(lowest=0.75, highest=0.98, after_miss=-0.005, after_hit=0.0003)


class Aim:
    def __init__(self, target_s: float, tuning: Tuning) -> None:
        self._tuning = tuning
        self._share = tuning.highest
        self.retarget(target_s)

    def retarget(self, target_s: float) -> None:
        self.target_s, self.aimed_s = target_s, target_s * self._share

    def correct(self, took_s: float) -> None:
        tuning = self._tuning
        if took_s <= self.target_s:
            self._share = min(tuning.highest, self._share + tuning.after_hit)
        elif took_s < 1.25 * self.target_s:  # A wide miss has causes that no margin would cure.
            self._share = max(tuning.lowest, self._share + tuning.after_miss)
        self.retarget(self.target_s)
