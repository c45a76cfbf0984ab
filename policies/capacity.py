"""How much of a replica a request takes up, when the replica runs at its knee."""

import math

from policies.pace import Pace
from policies.replica import Replica

Size = tuple[float, float, float]
"""A request's prompt, cached and output tokens."""


def share_of(size: Size, pace: Pace, replica: Replica) -> tuple[float, float]:
    """Return the seconds of the whole replica that a request takes, and how many run at once.

    It costs its own work, and its part of the fixed cost of the steps that it is in.
    That part is set by whichever runs out first: time per token, the pool or the slots.
    """
    costs = pace.meter.costs
    prompt_tokens, cached_tokens, output_tokens = size
    held_tokens = prompt_tokens + output_tokens / 2
    fixed_s = costs.each_s.steps
    own_s = costs.prefill_s(prompt_tokens - cached_tokens, cached_tokens)
    own_s += output_tokens * costs.own_step_s(1, held_tokens)
    if pace.tpot.aimed_s <= fixed_s:
        return math.inf, 0
    steps = max(
        own_s / (pace.tpot.aimed_s - fixed_s),
        output_tokens * (held_tokens - cached_tokens) / (replica.facts.kv_tokens or math.inf),
        output_tokens / (replica.slots or math.inf),
    )
    return own_s + steps * fixed_s, max(1, max(1, output_tokens) / steps) if steps else math.inf
