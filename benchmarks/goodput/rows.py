"""The rows of the table. Each measures its figures for one seed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean

from benchmarks.goodput import workloads
from benchmarks.goodput.baseline import PrefixAffinity, count_good, tune
from benchmarks.goodput.workloads import CHAT, DURATION_S, OVERLOADS, UNIFORM, Workload
from gateway.ledger import Ledger
from gateway.ledger.virtual import VirtualRedis
from gateway.loadtest.fronts import Gateways, NoGateway
from gateway.loadtest.records import Outcome, Targets
from gateway.loadtest.replay import SpeedChange, replay
from gateway.loadtest.traces import read_schedule
from gateway.loadtest.workloads import Lengths, Traffic, closed_loop, generate, poisson
from gateway.simulator.profile import PROFILES, Profile
from policies.principal import Principal
from policies.rules import Order, Rules
from tests.support.redis import RedisServer

L4, A100 = PROFILES["l4-qwen3-8b"], PROFILES["a100-qwen3-8b"]
TARGETS = Targets(ttft_s=2, tpot_s=0.1)
RULES = Rules(order=Order.GOODPUT, target_ttft_s=TARGETS.ttft_s, target_tpot_s=TARGETS.tpot_s)
KNEEGATE = Gateways(RULES)
SEEDS = [1, 2, 3, 4, 5]  # Defaults were chosen on 101 to 104.


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    at_least: float | None = None
    at_most: float | None = None


Row = Callable[[Path, int], Iterator[Figure]]


def overload(
    workload: Workload,
    profile: Profile,
    at_least: float | None,
    data: Path,
    seed: int,
    *,
    tokens_at_least: float | None = None,
    scale: float = 1,
    duration_s: float = DURATION_S,
) -> Iterator[Figure]:
    requests = workload(data, seed, scale, duration_s)
    ours = replay(requests, [profile] * 2, KNEEGATE).summary.total
    theirs = tune(requests, [profile] * 2).run.summary.total
    yield Figure("goodput ÷ baseline's", ours.good / theirs.good, at_least)
    if tokens_at_least:
        ratio = ours.good_output_tokens / theirs.good_output_tokens
        yield Figure("good output tokens ÷ baseline's", ratio, tokens_at_least)


def less_to_see(data: Path, seed: int) -> Iterator[Figure]:
    requests = workloads.azure(data, seed)
    theirs = count_good(tune(requests, [L4] * 2).run)
    hidden = workloads.with_hidden_lengths(requests)
    for name, schedule, streamed in (
        ("`max_tokens` 4,096", hidden, True),
        ("unstreamed", requests, False),
        ("both", hidden, False),
    ):
        run = replay(schedule, [L4] * 2, replace(KNEEGATE, streamed=streamed))
        yield Figure(f"{name}: goodput ÷ baseline's", count_good(run) / theirs)


def light_load(data: Path, seed: int) -> Iterator[Figure]:
    mix = [replace(CHAT, share=9), replace(CHAT, prompt=Lengths(9000))]
    requests = generate(poisson(0.5, 4 * DURATION_S, seed), mix, seed)
    run = replay(requests, [L4] * 2, KNEEGATE)
    yield Figure("refused", run.summary.total.outcomes[Outcome.REJECTED], at_most=0)
    yield Figure(
        "goodput ÷ baseline's", count_good(run) / count_good(tune(requests, [L4] * 2).run), 1
    )


def cliff(data: Path, seed: int) -> Iterator[Figure]:
    """The trace is fixed, so the seed only jitters the steps."""
    front = Gateways(replace(RULES, queue_max_age_s=300))
    for spacing_s, at_most_s in ((2.5, 0.878), (2.0, 4)):
        requests = read_schedule(data / "serq_short_base.csv", spacing_s=spacing_s)
        records = replay(requests, [replace(A100, jitter=0.02)], front, seed=seed).records
        answered = [each for each in records if each.outcome is Outcome.COMPLETED]
        mean_s = fmean(each.ttft_s for each in answered if each.planned_s >= 90)
        yield Figure(f"{spacing_s} s apart: mean first token, s", mean_s, at_most=at_most_s)
        yield Figure(f"{spacing_s} s apart: unanswered", len(records) - len(answered), at_most=0)


def pacing(data: Path, seed: int) -> Iterator[Figure]:
    requests = closed_loop(generate([0] * 128, [UNIFORM], seed), users=32)
    paced, unpaced = (
        replay(requests, [replace(L4, jitter=0.02)], front, seed=seed).summary
        for front in (Gateways(Rules(target_itl_s=0.25), knee=32), NoGateway())
    )
    yield Figure("P99 gap, ms", 1000 * paced.total.gap_s.p99, at_most=250)
    yield Figure("output ÷ unpaced", paced.output_tokens_per_s / unpaced.output_tokens_per_s, 0.93)


def loose_limits(data: Path, seed: int) -> Iterator[Figure]:
    """Without targets, so that only the pool binds."""
    truthful = generate([0] * 1200, [Traffic(Lengths(800, 0.5), Lengths(177, 0.5))], seed)
    loose, exact = (
        replay(closed_loop(requests, users=80), [L4] * 2, Gateways(Rules(queue_max_age_s=300)))
        for requests in (workloads.with_hidden_lengths(truthful), truthful)
    )
    ratio = loose.summary.output_tokens_per_s / exact.summary.output_tokens_per_s
    yield Figure("output ÷ with truthful limits", ratio, 0.9)
    per_minute = 60 * loose.summary.engines.retractions / loose.summary.duration_s
    yield Figure("retractions a minute", per_minute, at_most=1)


def flood(data: Path, seed: int) -> Iterator[Figure]:
    """Four principals share a fleet that carries about 1.6 requests a second."""
    names = ["a", "b", "c", "flood"]
    front = replace(KNEEGATE, principals={name: Principal(name) for name in names})
    modest = [replace(CHAT, principal=name) for name in names[:3]]
    others = generate(poisson(3 * 0.3, 2 * DURATION_S, seed), modest, seed)

    def others_good(rate: float) -> int:
        offsets_s = poisson(rate, 2 * DURATION_S, -seed)
        own = generate(offsets_s, [replace(CHAT, principal="flood")], -seed, id_prefix="f")
        by_principal = replay(others + own, [L4] * 2, front).summary.by_principal
        return sum(by_principal[name].good for name in names[:3])

    yield Figure("the others' goodput ÷ without", others_good(4.0) / others_good(0.3), 0.95)


def slowdown(data: Path, seed: int) -> Iterator[Figure]:
    change = SpeedChange(DURATION_S / 2, replica=0, speed=1 / 3)
    run = replay(workloads.chat(data, seed), [L4] * 2, KNEEGATE, changes=[change])
    after = [each for each in run.records if each.replica and each.planned_s > change.at_s + 30]
    yield Figure("on target from 30 s later", fmean(r.is_good(TARGETS) for r in after), 0.9)


def mooncake_fleet(profile: Profile) -> list[Profile]:
    return [replace(profile, pool_tokens=2**18, context_tokens=2**17)] * 8


def mooncake(data: Path, seed: int) -> Iterator[Figure]:
    requests, profiles = workloads.mooncake(data, seed), mooncake_fleet(L4)
    ours = count_good(replay(requests, profiles, KNEEGATE))
    yield Figure("goodput ÷ baseline's", ours / count_good(tune(requests, profiles).run), 1.5)
    affinity = tune(requests, profiles, PrefixAffinity).run
    yield Figure("goodput ÷ tuned prefix affinity's", ours / count_good(affinity))


def mooncake_below_capacity(data: Path, seed: int) -> Iterator[Figure]:
    requests, profiles = workloads.mooncake(data, seed), mooncake_fleet(A100)
    ours = count_good(replay(requests, profiles, KNEEGATE))
    yield Figure("goodput ÷ baseline's", ours / count_good(tune(requests, profiles).run))
    yield Figure("share of all requests on target", ours / len(requests))


def three_gateways(data: Path, seed: int) -> Iterator[Figure]:
    requests = workloads.azure(data, seed)
    with RedisServer() as server:

        def ledgers() -> list[Ledger]:
            redis = VirtualRedis(server.client)
            return [redis.session().ledger for _ in range(3)]

        three = count_good(replay(requests, [L4] * 2, replace(KNEEGATE, ledgers=ledgers)))
    yield Figure(
        "goodput ÷ one gateway's", three / count_good(replay(requests, [L4] * 2, KNEEGATE)), 0.9
    )


def _overloads(
    suffix: str, profile: Profile, goals: Sequence[float], **size: float
) -> dict[str, Row]:
    return {
        name + suffix: partial(overload, workload, profile, goal, **size)
        for (name, workload), goal in zip(OVERLOADS.items(), goals, strict=True)
    }


ROWS: dict[str, Row] = {
    **_overloads("", L4, (2, 1.7, 2, 0.95)),
    "Azure lengths": partial(overload, workloads.azure, L4, 2, tokens_at_least=1.4),
    "Azure lengths, less to see": less_to_see,
    "Light load, long prompts": light_load,
    "A100 agent replay": cliff,
    "32 users, paced": pacing,
    "Ask 4,096, use 200": loose_limits,
    "One principal floods": flood,
    "One replica slows 3×": slowdown,
    "Mooncake, eight L4": mooncake,
    "Mooncake, eight A100": mooncake_below_capacity,
    "Three gateways on Redis": three_gateways,
    **_overloads(", SGLang", replace(L4, scheduler="sglang"), [0.95] * 4),
    **_overloads(", A100", A100, [0.95] * 4, scale=8, duration_s=60),
}
