"""Finds a limit with few trials, since each trial is a whole run."""

from collections.abc import Callable


def last_true(holds: Callable[[int], bool], most: int, first: int = 1) -> int:
    """Return the last count up to `most` that holds, or zero: double from `first`, then bisect."""
    good, bad = 0, most + 1
    while good + 1 < bad:
        count = min(most, max(first, 2 * good)) if bad > most else (good + bad) // 2
        good, bad = (count, bad) if holds(count) else (good, count)
    return good
