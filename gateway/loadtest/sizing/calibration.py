"""Turns the runs of a sweep into a simulator profile."""

from collections.abc import Sequence
from dataclasses import replace

from gateway.loadtest.runs import Run
from gateway.loadtest.sizing.fitting import Fit, fit_costs
from gateway.loadtest.sizing.sweep import Cause, Load, Point, Sweep, cause_of_misses
from gateway.loadtest.virtual.fronts import NoGateway
from gateway.loadtest.virtual.replay import replay
from gateway.simulator.profile import Profile, StepCost
from policies.engine import ReplicaInfo

UNKNOWN_TOKENS = 1_000_000
"""Stands for a pool or context that the replica does not report: too large to be a limit."""

# The engines' defaults, commonest first. No engine but SGLang reports its own.
_STEP_BUDGETS = (2048, 8192, 512)
_CLOSE_ENOUGH = 0.02


def other_lengths(sweep: Sweep, info: ReplicaInfo) -> list[Load]:
    """Return loads that tell the cost of a token from that of a request, as one length cannot."""
    prompt, output, users = sweep.load.prompt_tokens, sweep.load.output_tokens, max(1, sweep.knee)
    # Leaves a margin for a tokenizer that finds more tokens than were planned.
    room = min(info.context_tokens or UNKNOWN_TOKENS, info.kv_tokens or UNKNOWN_TOKENS) * 9 // 10
    longer = max(prompt, min(4 * prompt, room - 2 * output))
    loads = [
        Load(users, max(1, prompt // 8), output, rounds=2),
        Load(max(1, users * prompt // longer), longer, output, rounds=2),
    ]
    return [load for load in loads if load.prompt_tokens != prompt]


def figures(run: Run) -> dict[str, float]:
    """Return the seconds that a profile is fitted to, and judged by."""
    total = run.summary.total
    return {
        "mean first token": total.ttft_s.mean or 0.0,
        "mean time per token": total.tpot_s.mean or 0.0,
        "duration": run.duration_s,
    }


def fit_profile(
    sweep: Sweep, others: Sequence[Point], info: ReplicaInfo, model: str, is_sglang: bool
) -> Fit:
    """Fit to the doublings of the sweep and the other lengths. The first must be answered."""
    doublings = [point for users, point in sweep.points.items() if users.bit_count() == 1]
    points = [point for point in (*doublings, *others) if point.answered]
    step_s = sweep.points[1].steady.tpot_s.mean or sweep.points[1].run.duration_s
    start = Profile(
        model=model,
        cost=StepCost(base_s=step_s),
        pool_tokens=info.kv_tokens or UNKNOWN_TOKENS,
        context_tokens=info.context_tokens or UNKNOWN_TOKENS,
        block_tokens=info.block_tokens if info.block_tokens > 1 else 16,
        max_sequences=info.knee or _sequences(sweep, info),
        scheduler="sglang" if is_sglang else "vllm",
    )

    def errors_of(profile: Profile) -> list[float]:
        errors = []
        for point in points:
            simulated = figures(replay(point.load.requests(), [profile], NoGateway()))
            errors += [simulated[name] / s - 1 for name, s in figures(point.run).items() if s]
        return errors

    fits = []
    for step_tokens in _STEP_BUDGETS:
        fits.append(fit_costs(replace(start, step_tokens=step_tokens), errors_of, step_s))
        if fits[-1].typical_error < _CLOSE_ENOUGH:
            break
    return min(fits, key=lambda fit: fit.typical_error)


def _sequences(sweep: Sweep, info: ReplicaInfo) -> int:
    """Return the cap on running requests that the sweep ran into, else one that it never would."""
    for point in sweep.points.values():
        if point.held_at and cause_of_misses(point, info) is Cause.SLOTS:
            return point.held_at
    return max(256, *sweep.points)
