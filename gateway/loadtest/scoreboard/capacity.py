"""Finds the rate at which a share on target is still reached."""

import math
from collections.abc import Callable, Mapping

_STRIDE = 1.25
_CLOSE = 1.13  # Between rates this near, the share is taken to fall in a straight line.


def capacity(
    shares: Mapping[float, float],
    goal: float,
    bounds: tuple[float, float],
    measure: Callable[[float], float] | None = None,
) -> float:
    """Return the highest rate that reaches the goal, from the shares known at some rates.

    With `measure` it tries more rates, within the bounds. If none reaches the goal it returns zero.
    """
    shares = dict(shares)
    while True:
        good = max((rate for rate, share in shares.items() if share >= goal), default=0.0)
        bad = min((rate for rate in shares if rate > good), default=math.inf)
        if not good:
            rate = bad / _STRIDE**2
        elif bad == math.inf:
            rate = good * _STRIDE
        else:
            rate = math.sqrt(good * bad)
        if not measure or bad <= good * _CLOSE or not bounds[0] <= rate <= bounds[1]:
            break
        shares[rate] = measure(rate)
    if not good or bad == math.inf:
        return good
    return good + (bad - good) * (shares[good] - goal) / (shares[good] - shares[bad])
