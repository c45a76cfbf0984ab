"""The gateway's costs beside its goals, in about two minutes.

    python -m benchmarks.proxy.goals --peers DIR

DIR holds a virtualenv for each peer, named smg and vllm-router.
"""

import argparse
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import uvloop

from benchmarks.commands.running import print_header, print_row
from benchmarks.proxy import bodies, processes
from benchmarks.proxy.measures import request_us, token_us, turn_us

_ROUNDS = 3
_OURS, _WITH_TARGETS = "kneegate", "kneegate with targets"
_TURN, _REQUEST, _TOKEN = "An agent's turn", "A chat request", "A token"
_MEASURES = {_TURN: turn_us, _REQUEST: request_us, _TOKEN: token_us}
_GOALS = {_TURN: 0.5, _REQUEST: 0.8, _TOKEN: 0.8}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, metavar="DIR", required=True)
    peers = parser.parse_args().peers
    processes.keep_off_the_proxys_core()
    with processes.replicas() as ports:
        costs_us = _costs_us(peers, ports)
        print_header("Proxy", *(f"{load} (µs)" for load in _MEASURES))
        for name, row in costs_us.items():
            print_row(name, *(f"{cost_us:,.1f}" for cost_us in row.values()))
        print()
        pause_s = uvloop.run(bodies.measure(ports, bodies.worst_cases(), seconds=2))
    print()
    ours, with_targets = costs_us.pop(_OURS), costs_us.pop(_WITH_TARGETS)
    print_header("Figure", "Measured", "Goal")
    for load, goal in _GOALS.items():
        ratio = ours[load] / min(row[load] for row in costs_us.values())
        print_row(f"{load}, beside the better router", f"{ratio:.2f}×", f"{goal}×")
    for load in _MEASURES:
        ratio = with_targets[load] / ours[load]
        print_row(f"{load} with targets, beside none", f"{ratio:.2f}×", "1.15×")
    print_row("The longest pause", f"{pause_s * 1000:.0f} ms", "20 ms")


def _costs_us(peers: Path, ports: list[int]) -> dict[str, dict[str, float]]:
    """The proxies take turns, and a cost is the median of the rounds."""
    starters = {
        _OURS: processes.kneegate(ports),
        _WITH_TARGETS: processes.kneegate(ports, processes.PROXY_CORE, **processes.TARGETS),
        **processes.rust_routers(peers, ports),
    }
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
