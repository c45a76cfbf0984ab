"""How much of a replica a request takes up, when the replica runs at its knee."""

import math
from typing import NamedTuple

from policies.pace import Pace
from policies.replica import Facts


class Size(NamedTuple):
    prompt_tokens: float
    cached_tokens: float
    output_tokens: float


class Share(NamedTuple):
    work_s: float  # Seconds of the whole replica.
    knee: float  # How many such requests run at once.


def share_of(size: Size, pace: Pace, facts: Facts) -> Share:
    """A request costs its own work, and its part of the fixed cost of the steps that it is in.

    That part is set by whichever runs out first: time per token, the pool or the slots.
    """
    costs = pace.meter.costs
    prompt_tokens, cached_tokens, output_tokens = size
    held_tokens = prompt_tokens + output_tokens / 2
    fixed_s = costs.each_s.steps
    own_s = costs.prefill_s(prompt_tokens - cached_tokens, cached_tokens)
    own_s += output_tokens * costs.own_step_s(1, held_tokens)
    if pace.aimed_tpot_s <= fixed_s:
        return Share(math.inf, 0)
    steps = max(
        own_s / (pace.aimed_tpot_s - fixed_s),
        output_tokens * (held_tokens - cached_tokens) / (facts.kv_tokens or math.inf),
        output_tokens / (facts.knee or math.inf),
    )
    return Share(own_s + steps * fixed_s, max(1, output_tokens / steps) if steps else math.inf)
