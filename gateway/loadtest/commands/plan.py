"""`kneegate plan`: the replicas that a schedule needs, its cliff, and what memory would buy."""

import argparse
import sys
from dataclasses import astuple, replace
from pathlib import Path

from gateway.errors import UsageError
from gateway.loadtest.commands import options
from gateway.loadtest.comparison import aligned, seconds
from gateway.loadtest.fronts import Front, Gateways, NoGateway
from gateway.loadtest.plots import line_chart
from gateway.loadtest.records import Targets
from gateway.loadtest.sizing.capacity import CLIFF_SHARE, MOST_LOAD, Planner, Trial
from gateway.loadtest.sizing.options import add_share
from gateway.loadtest.traces import read_schedule
from gateway.simulator.profile import Profile
from gateway.simulator.profile_file import add_profile_arguments, profile_from_arguments
from policies.rules import Order, Rules

_POOL_MULTIPLES = (2, 4)
_NO_RATE = "All requests start at once, so there is no rate to raise toward a cliff."


def main(argv: list[str]) -> int:
    arguments = _parser().parse_args(argv)
    profile, targets = profile_from_arguments(arguments), options.targets(arguments)
    requests = read_schedule(arguments.schedule)
    has_rate = requests[0].offset_s < requests[-1].offset_s
    if arguments.plot and not has_rate:
        raise UsageError(f"--plot: all of {arguments.schedule} starts at once, so it has no rate")
    front, way_in = _front(arguments, targets)
    planner = Planner(requests, profile, front, targets, arguments.share, _show_progress)
    print(
        f"Simulated: {len(requests):,} requests over {seconds(requests[-1].offset_s)}, "
        f"on {profile.model}, {way_in}.\n"
        f"Goal: {planner.share * 100:g}% get a first token in "
        f"{seconds(targets.ttft_s)}, then {seconds(targets.tpot_s)} a token.\n",
        flush=True,
    )
    if (replicas := planner.replicas_needed()) is None:
        _report(_out_of_reach(planner))
        return 1
    planners = [planner]
    for multiple in _POOL_MULTIPLES:
        larger = replace(profile, pool_tokens=profile.pool_tokens * multiple)
        planners.append(replace(planner, profile=larger, guide=planners[-1]))
    _report(_needed(planner, replicas))
    _report(*(_margins(planner, replicas) if has_rate else [_NO_RATE]), "")
    _report(*aligned(_pool_table(planners, replicas, has_rate)))
    if arguments.plot:
        with options.writing(arguments.plot):
            arguments.plot.write_text(_plot(planners, replicas), encoding="utf-8")
    return 0


def _front(arguments: argparse.Namespace, targets: Targets) -> tuple[Front, str]:
    if arguments.learn:
        rules = Rules(
            order=Order.GOODPUT, target_ttft_s=targets.ttft_s, target_tpot_s=targets.tpot_s
        )
        return Gateways(rules, knee=arguments.knee), "behind a gateway that learns the knee"
    if arguments.knee:
        return Gateways(knee=arguments.knee), f"behind a gateway with a knee of {arguments.knee}"
    return NoGateway(), "with no admission control"


def _show_progress(profile: Profile, replicas: int, load: float, trial: Trial) -> None:
    line = (
        f"pool {profile.pool_tokens:,}, replicas {replicas}, load {load:.2f}x: "
        f"{trial.good_share:.1%} on target"
    )
    print(line, end="\x1b[K\r" if sys.stderr.isatty() else "\n", file=sys.stderr, flush=True)


def _report(*lines: str) -> None:
    if sys.stderr.isatty():
        print("\x1b[K", end="", file=sys.stderr, flush=True)
    print(*lines, sep="\n", flush=True)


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
    margins = planner.margins(replicas)
    return [
        f"They hold the goal up to {_load(margins.on_target_to)} this load.",
        f"The cliff, where under {CLIFF_SHARE:.0%} are on target, is at {_load(margins.cliff_at)}.",
    ]


def _pool_table(planners: list[Planner], replicas: int, has_rate: bool) -> list[list[str]]:
    table = [["pool, tokens", "replicas needed"]]
    if has_rate:
        table[0] += [f"{replicas} hold the goal to", "their cliff"]
    for planner in planners:
        loads = astuple(planner.margins(replicas)) if has_rate else ()
        needed = str(planner.replicas_needed() or "-")
        table.append([f"{planner.profile.pool_tokens:,}", needed, *map(_load, loads)])
    return table


def _load(multiple: float) -> str:
    if multiple > MOST_LOAD:
        return f"over {MOST_LOAD}x"
    return f"{multiple:.2f}x" if multiple >= 1 else "under 1x"


def _plot(planners: list[Planner], replicas: int) -> str:
    return line_chart(
        f"Requests on target with {replicas} of these replicas, simulated",
        {f"pool of {each.profile.pool_tokens:,}": each.curve(replicas) for each in planners},
        "load, as a multiple of the schedule's",
        percent=True,
        dots=True,
        y_marks={"goal": planners[0].share, "cliff": CLIFF_SHARE},
    )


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
    add("--plot", type=Path, metavar="FILE.svg", help="draw the share on target against load")
    add_profile_arguments(parser)
    return parser
