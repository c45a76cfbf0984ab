"""`kneegate plan`: the replicas that a schedule needs, its cliff, and what memory would buy."""

import argparse
import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from gateway.errors import UsageError
from gateway.loadtest import charts, lab, terminal
from gateway.loadtest.commands import options
from gateway.loadtest.comparison import seconds
from gateway.loadtest.fronts import Front, Gateways, NoGateway
from gateway.loadtest.records import Targets
from gateway.loadtest.rivals.race import with_targets
from gateway.loadtest.sizing.capacity import (
    CLIFF_SHARE,
    LONG_REQUESTS,
    MOST_LOAD,
    Planner,
    Trial,
    sample,
)
from gateway.loadtest.sizing.options import add_share
from gateway.loadtest.traces import read_schedule
from gateway.simulator.profile_file import add_profile_arguments, profile_from_arguments

_POOL_MULTIPLES = (2, 4)
_CLOSE_IF_LONG = 1.13
_NO_RATE = "All requests start at once, so there is no rate to raise toward a cliff."


@dataclass(frozen=True, slots=True)
class _Pools:
    """A planner for each pool. If they play a sample, their figures are scaled to the whole's."""

    whole: Planner
    planners: list[Planner]

    @property
    def sampled(self) -> bool:
        return self.whole is not self.planners[0]

    def replicas_needed(self, planner: Planner) -> int | None:
        own, base, whole = (p.replicas_needed() for p in (planner, self.planners[0], self.whole))
        return math.ceil(own * whole / base) if own and base and whole else own

    def most_load(self, planner: Planner, replicas: int, share: float) -> float:
        planners = (planner, self.planners[0], self.whole)
        own, base, whole = (each.most_load(replicas, share) for each in planners)
        load = own / base * whole if base else whole
        is_enough = (self.replicas_needed(planner) or math.inf) <= replicas
        return max(1, load) if is_enough and share <= planner.share else load


def main(argv: list[str]) -> int:
    arguments = _parser().parse_args(argv)
    lab.require()
    profile, targets = profile_from_arguments(arguments), options.targets(arguments)
    requests = read_schedule(arguments.schedule)
    has_rate = requests[0].offset_s < requests[-1].offset_s
    if arguments.plot and not has_rate:
        raise UsageError(f"--plot: all of {arguments.schedule} starts at once, so it has no rate")
    has_batch = any(request.is_batch for request in requests)
    front, way_in = _front(arguments, targets, has_batch)
    print(
        f"Simulated: {len(requests):,} requests over {seconds(requests[-1].offset_s)}, "
        f"on {profile.model}, {way_in}.\n"
        f"Goal: {arguments.share * 100:g}% get a first token in "
        f"{seconds(targets.ttft_s)}, then {seconds(targets.tpot_s)} a token."
        + " Batch work may wait for its first."
        * has_batch,
        end="\n\n",
        flush=True,
    )
    with terminal.progress("plan") as show:
        planner = Planner(requests, profile, front, targets, arguments.share, partial(_tell, show))
        pools = _pools(planner, may_sample=not arguments.whole)
        if (replicas := planner.replicas_needed()) is None:
            print(_out_of_reach(planner))
            return 1
        print(_needed(planner, replicas), flush=True)
        print(*(_margins(planner, replicas) if has_rate else [_NO_RATE]), "", sep="\n", flush=True)
        print(terminal.table_text(_pool_table(pools, replicas, has_rate)))
    if pools.sampled:
        print(
            f"The larger pools are estimated from {len(pools.planners[0].requests):,} "
            "requests. --whole plays them all."
        )
    if arguments.plot:
        with options.writing(arguments.plot):
            arguments.plot.write_text(_plot(pools, replicas), encoding="utf-8")
    return 0


def _pools(whole: Planner, may_sample: bool) -> _Pools:
    planners = [whole]
    if len(whole.requests) > LONG_REQUESTS and (stretch := sample(whole.requests)):
        whole.close = _CLOSE_IF_LONG
        whole.guide = replace(whole, requests=stretch)
        planners = [whole.guide if may_sample else whole]
    for multiple in _POOL_MULTIPLES:
        larger = replace(whole.profile, pool_tokens=whole.profile.pool_tokens * multiple)
        planners.append(replace(planners[-1], profile=larger, guide=planners[-1]))
    return _Pools(whole, planners)


def _front(arguments: argparse.Namespace, targets: Targets, has_batch: bool) -> tuple[Front, str]:
    """Only a gateway can make batch work wait, so such a schedule gets one unless told not to."""
    if arguments.no_gateway and (arguments.learn or arguments.knee):
        raise UsageError("--no-gateway goes with neither --learn nor --knee")
    if arguments.learn or (has_batch and not (arguments.knee or arguments.no_gateway)):
        learning = replace(with_targets(targets), knee=arguments.knee)
        return learning, "behind a gateway that learns the knee"
    if arguments.knee:
        return Gateways(knee=arguments.knee), f"behind a gateway with a knee of {arguments.knee}"
    return NoGateway(), "with no admission control"


def _tell(
    show: terminal.ShowProgress, planner: Planner, replicas: int, load: float, trial: Trial
) -> None:
    show(
        f"pool {planner.profile.pool_tokens:,}, replicas {replicas}, load {load:.2f}x: "
        f"{trial.good_share:.1%} on target"
    )


def _out_of_reach(planner: Planner) -> str:
    (replicas, _), trial = max(planner.trials.items(), key=lambda item: item[1].good_share)
    context_tokens = planner.profile.longest_tokens
    too_long = sum(request.prompt_tokens >= context_tokens for request in planner.requests)
    return (
        f"No number of replicas is enough: the best was {trial.good_share:.1%}, on {replicas}.\n"
        + f"{too_long:,} prompts exceed the {context_tokens:,} tokens that a replica takes.\n"
        * bool(too_long)
        + "Loosen --ttft or --tpot, lower --share, or try a faster or larger profile."
    )


def _needed(planner: Planner, replicas: int) -> str:
    shares = f"{planner.trial(replicas).good_share:.1%} on target"
    if replicas > 1:
        shares += f"; {planner.trial(replicas - 1).good_share:.1%} with {replicas - 1}"
    return f"Replicas needed: {replicas} ({shares})."


def _margins(planner: Planner, replicas: int) -> list[str]:
    goal, cliff = (_load(planner.most_load(replicas, s)) for s in (planner.share, CLIFF_SHARE))
    return [
        f"They hold the goal up to {goal} this load.",
        f"The cliff, where under {CLIFF_SHARE:.0%} are on target, is at {cliff}.",
    ]


def _pool_table(pools: _Pools, replicas: int, has_rate: bool) -> list[list[str]]:
    table = [["pool, tokens", "replicas needed"]]
    shares = (pools.whole.share, CLIFF_SHARE) if has_rate else ()
    if has_rate:
        table[0] += [f"{replicas} hold the goal to", "their cliff"]
    for planner in pools.planners:
        needed = str(pools.replicas_needed(planner) or "-")
        loads = (_load(pools.most_load(planner, replicas, share)) for share in shares)
        table.append([f"{planner.profile.pool_tokens:,}", needed, *loads])
    return table


def _load(multiple: float) -> str:
    if multiple >= MOST_LOAD:
        return f"over {MOST_LOAD}x"
    return f"{multiple:.2f}x" if multiple >= 1 else "under 1x"


def _plot(pools: _Pools, replicas: int) -> str:
    curves = {"the whole schedule": pools.whole.curve(replicas)} if pools.sampled else {}
    for each in pools.planners:
        name = f"pool of {each.profile.pool_tokens:,}" + ", sample" * pools.sampled
        curves[name] = each.curve(replicas)
    chart = charts.lines(
        f"With {replicas} of these replicas, simulated",
        curves,
        "load, as a multiple of the schedule's",
        "requests on target",
        percent=True,
        dots=True,
        y_marks={"goal": pools.whole.share, "cliff": CLIFF_SHARE},
    )
    return charts.svg(chart)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kneegate plan",
        description="Replay a schedule on simulated replicas, to find how many it needs, "
        "how far it is from the cliff, and what a larger KV pool would buy.",
    )
    add = parser.add_argument
    add("schedule", type=Path, help="a file from `kneegate schedule`, or a trace")
    options.add_targets(parser)
    add_share(parser, "95%")
    add("--knee", type=options.whole(10**6), metavar="N", help="behind a gateway with this knee")
    add("--learn", action="store_true", help="behind a gateway that is given the targets")
    add("--no-gateway", action="store_true", help="the default, unless there is batch work")
    add("--whole", action="store_true", help="play all of a long schedule on the larger pools too")
    add("--plot", type=Path, metavar="FILE.svg", help="draw the share on target against load")
    add_profile_arguments(parser)
    return parser
