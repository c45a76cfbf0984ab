"""Finds a limit with few trials, since each trial is a whole run."""

from collections.abc import Callable


def last_true(holds: Callable[[int], bool], most: int, first: int = 1) -> int:
    """Return the last count up to `most` that holds, or zero: double from `first`, then bisect."""
    good, bad = 0, most + 1
    while good + 1 < bad:
        count = min(most, max(first, 2 * good)) if bad > most else (good + bad) // 2
        good, bad = (count, bad) if holds(count) else (good, count)
    return good


def last_true_near(holds: Callable[[int], bool], most: int, guess: int) -> int:
    """As `last_true`, but outward from a guess, which takes two trials if that is right."""
    guess = max(1, min(guess, most))
    if holds(guess):
        return guess + last_true(lambda above: holds(guess + above), most - guess)
    return guess - 1 - last_true(lambda below: not holds(guess - below), guess - 1)
