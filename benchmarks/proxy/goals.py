"""The gateway's costs beside its goals, in about three minutes.

    make compiled
    python -m benchmarks.proxy.goals --peers DIR

DIR holds a virtualenv for each peer, named smg and vllm-router.
"""

import argparse
from collections import defaultdict
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import uvloop

from benchmarks.commands.running import print_header, print_row
from benchmarks.proxy import bodies, processes
from benchmarks.proxy.measures import request_us, token_us, turn_us
from benchmarks.proxy.processes import Server

_ROUNDS = 3
_TURN, _REQUEST, _TOKEN = "An agent's turn", "A chat request", "A token"
_MEASURES = {_TURN: turn_us, _REQUEST: request_us, _TOKEN: token_us}
_GOALS = {_TURN: 0.5, _REQUEST: 0.8, _TOKEN: 0.8}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, metavar="DIR", required=True)
    parser.add_argument("--compiled", type=Path, metavar="DIR", default=Path("dist/compiled"))
    arguments = parser.parse_args()
    if not any(arguments.compiled.glob("*.so")):
        parser.error(f"{arguments.compiled} has no compiled build: run `make compiled`")
    builds = {"compiled": arguments.compiled, "interpreted": Path()}
    processes.keep_off_the_proxys_core()
    with processes.replicas() as ports:
        routers = processes.rust_routers(arguments.peers, ports)
        starters = {}
        for name, build in builds.items():
            start = partial(processes.kneegate, ports, processes.PROXY_CORE, build)
            starters |= {_plain(name): start(), _with_targets(name): start(**processes.TARGETS)}
        costs_us = _costs_us(starters | routers)
        print_header("Proxy", *(f"{load} (µs)" for load in _MEASURES))
        for name, row in costs_us.items():
            print_row(name, *(f"{cost_us:,.1f}" for cost_us in row.values()))
        print()
        pause_s = uvloop.run(bodies.measure(ports, bodies.worst_cases(), seconds=2))
    print()
    print_header("Figure", *map(str.capitalize, builds), "Goal")
    for load, goal in _GOALS.items():
        best_us = min(costs_us[name][load] for name in routers)
        ratios = [f"{costs_us[_plain(name)][load] / best_us:.2f}×" for name in builds]
        print_row(f"{load}, beside the better router", *ratios, f"{goal}×")
    for load in _MEASURES:
        ratios = [
            f"{costs_us[_with_targets(name)][load] / costs_us[_plain(name)][load]:.2f}×"
            for name in builds
        ]
        print_row(f"{load} with targets, beside none", *ratios, "1.15×")
    print_row("The longest pause", "", f"{pause_s * 1000:.0f} ms", "20 ms")


def _plain(build: str) -> str:
    return f"kneegate, {build}"


def _with_targets(build: str) -> str:
    return f"{_plain(build)}, with targets"


def _costs_us(starters: dict[str, AbstractContextManager[Server]]) -> dict[str, dict[str, float]]:
    """The proxies take turns, and a cost is the median of the rounds."""
    samples: dict[tuple[str, str], list[float]] = defaultdict(list)
    with ExitStack() as stack:
        servers = {name: stack.enter_context(starter) for name, starter in starters.items()}
        for load in (_REQUEST, _TOKEN, _TURN):  # Turns last, since the routers keep their text.
            for _ in range(_ROUNDS):
                for name, server in servers.items():
                    samples[name, load].append(_MEASURES[load](server, 2))
    return {name: {load: median(samples[name, load]) for load in _MEASURES} for name in servers}


if __name__ == "__main__":
    main()
