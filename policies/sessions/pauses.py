"""How soon sessions come back, as a life table: returns and time paused, by a pause's age."""

import math
from bisect import bisect_right
from itertools import accumulate, pairwise
from operator import truediv

_AGES_S = [0.0, *(2 ** (step / 2) for step in range(2, 23))]  # Where each band of ages begins.
_WIDTHS_S = [end - start for start, end in pairwise(_AGES_S)]
_BANDS = range(len(_WIDTHS_S))
_HALF_LIFE_S = 600.0
_DOUBT_S = 30.0  # Paused time with no return, added so that a few quick returns prove nothing.


def band(age_s: float) -> int:
    return min(bisect_right(_AGES_S, max(0.0, age_s)), len(_BANDS)) - 1


class Pauses:
    """A pause that has not ended counts for the time that it has lasted."""

    def __init__(self) -> None:
        self.densities = [0.0 for _ in _BANDS]
        """Returns for each second of waiting, from this age on, if one stops at the best moment."""
        self.chances = [0.0 for _ in _BANDS]
        """That a pause of this age ever ends."""
        self._began_at: dict[object, float] = {}
        self._returns = [0.0 for _ in _BANDS]
        self._ended = [0.0 for _ in _BANDS]  # By a return, or by being forgotten.
        self._at = 0.0

    @property
    def count(self) -> float:
        return sum(self._ended) + len(self._began_at)

    def begin(self, session: object, now: float) -> None:
        self._began_at[session] = now

    def end(self, session: object, now: float, has_returned: bool) -> None:
        self._ended[at := band(now - self._began_at.pop(session))] += 1
        self._returns[at] += has_returned

    def reckon(self, now: float) -> None:
        if not any(self._returns):
            return
        kept, self._at = 0.5 ** ((now - (self._at or now)) / _HALF_LIFE_S), now
        self._returns = [each * kept for each in self._returns]
        self._ended = [each * kept for each in self._ended]
        began_at, ended = sorted(self._began_at.values()), [*accumulate(self._ended[::-1])][::-1]
        reached = [bisect_right(began_at, now - _AGES_S[at]) + ended[at] for at in _BANDS] + [0]
        paused_s = [(reached[at] + reached[at + 1]) / 2 * _WIDTHS_S[at] for at in _BANDS]
        staying = 1.0
        for at in reversed(_BANDS):
            returns = accumulate(self._returns[at:], initial=0.0)
            waited_s = accumulate(paused_s[at:], initial=_DOUBT_S)
            self.densities[at] = max(map(truediv, returns, waited_s))
            staying *= 1 - self._returns[at] / (reached[at] or math.inf)
            self.chances[at] = 1 - staying
