"""Finds a rival's best setting in hindsight, with few trials, since each is a whole run."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from gateway.loadtest.rivals.families import Knob, Setting
from gateway.loadtest.sizing.search import last_true

_Place = tuple[int, ...]
"""An index into each knob's values."""

_SCAN_POINTS = 8


@dataclass(frozen=True, slots=True)
class Effort:
    """How far a search goes."""

    scan: bool = True
    """First try the first knob over its whole range."""
    climb: bool = True
    polish_from: float = 0.0
    """The score from which a climb also tries wider moves."""
    stop_at: float = math.inf


def tune(
    knobs: Mapping[str, Knob],
    score: Callable[[Setting], float],
    hints: Iterable[Setting] = (),
    effort: Effort | None = None,
) -> Setting:
    """Return the setting with the highest score that a climb finds. None is scored twice.

    The climb starts from the best of the hints, which may lack knobs or lie between their values.
    """
    effort = effort or Effort()
    search = _Search(knobs, score, effort.stop_at)
    for hint in list(hints) or [{}]:
        search.visit(search.nearest(hint))
    if effort.scan and knobs:
        search.scan()
    if knobs and effort.climb:
        search.climb(effort.polish_from)
    return search.setting(search.best)


class _Search:
    def __init__(
        self, knobs: Mapping[str, Knob], score: Callable[[Setting], float], enough: float
    ) -> None:
        self._knobs = knobs
        self._sizes = [len(knob.values) for knob in knobs.values()]
        self._limits = [n for n, knob in enumerate(knobs.values()) if knob.is_limit]
        self._score = score
        self._enough = enough
        self._scores: dict[_Place, float] = {}

    @property
    def best(self) -> _Place:
        """Of equals, the one with the tightest limits."""
        return max(self._scores, key=lambda p: (self._scores[p], [-p[n] for n in self._limits]))

    def setting(self, place: _Place) -> Setting:
        knobs = zip(self._knobs.items(), place, strict=True)
        return {name: knob.values[index] for (name, knob), index in knobs}

    def nearest(self, hint: Setting) -> _Place:
        return tuple(
            min(
                (abs(value - hint.get(name, knob.usual)), n) for n, value in enumerate(knob.values)
            )[1]
            for name, knob in self._knobs.items()
        )

    def visit(self, place: _Place) -> float:
        if place not in self._scores:
            inside = all(0 <= index < size for index, size in zip(place, self._sizes, strict=True))
            if not inside or max(self._scores.values(), default=-math.inf) >= self._enough:
                return -math.inf
            self._scores[place] = self._score(self.setting(place))
        return self._scores[place]

    def scan(self) -> None:
        """Go down from the loosest value, until the score has fallen well past its peak."""
        _, *others = self.best
        size, peak = self._sizes[0], 0.0
        for index in range(size - 1, -1, -math.ceil(size / _SCAN_POINTS)):
            if (score := self.visit((index, *others))) < 0.7 * peak:
                return
            peak = max(peak, score)

    def climb(self, polish_from: float) -> None:
        """Move one limit at a time, then polish with every other move, until nothing gains."""
        count, limits = len(self._sizes), self._limits or [0]
        main = [_move(count, {knob: step}) for knob in limits for step in (-1, 1)]
        # Scores are noisy, so look past a dip, and at every value of the other knobs.
        wider = [_move(count, {knob: step}) for knob in limits for step in (-2, 2)]
        for knob, size in enumerate(self._sizes):
            if knob not in limits:
                wider += [_move(count, {knob: step}) for step in range(1 - size, size) if step]
        if len(limits) == 2:  # They trade against each other.
            wider += [_move(count, {limits[0]: step, limits[1]: -step}) for step in (-1, 1)]
        for knob in self._limits:
            self._tighten(knob)
        while sum(map(self._follow, main)) or (
            self.visit(self.best) >= polish_from and sum(map(self._follow, wider))
        ):
            pass

    def _tighten(self, knob: int) -> None:
        """A limit that never binds shows no slope, so go down to where it begins to."""
        start = self.best

        def is_no_worse(steps: int) -> bool:
            return self.visit(_moved(start, _move(len(start), {knob: -steps}))) >= self.visit(start)

        last_true(is_no_worse, start[knob])

    def _follow(self, move: _Place) -> bool:
        """Repeat a move while it gains, and say whether it did."""
        start = place = self.best
        while self.visit(_moved(place, move)) > self.visit(place):
            place = _moved(place, move)
        return place != start


def _move(knobs: int, steps: Mapping[int, int]) -> _Place:
    return tuple(steps.get(knob, 0) for knob in range(knobs))


def _moved(place: _Place, move: _Place) -> _Place:
    return tuple(index + step for index, step in zip(place, move, strict=True))
