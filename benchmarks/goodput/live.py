"""Goodput in real time and over HTTP: kneegate beside HAProxy with a tuned `maxconn`.

On simulated replicas, HAProxy gets the cap and age that won in virtual time, and the caps on
either side. On a real engine it gets every cap named, one run after another.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

from benchmarks.commands.running import (
    gateway,
    kneegate,
    print_header,
    print_row,
    simulator,
    summary,
)
from benchmarks.goodput.rows import L4, TARGETS
from benchmarks.goodput.workloads import OVERLOADS, of_row
from benchmarks.proxy import processes
from gateway.durations import duration
from gateway.loadtest.records import Targets
from gateway.loadtest.rivals.families import CAP, Setting, families
from gateway.loadtest.rivals.race import Case
from gateway.loadtest.schedule import Request, write_schedule
from gateway.loadtest.trial import Terms
from gateway.loadtest.workloads import resized

Proxy = Callable[[list[str]], AbstractContextManager[str]]
"""Starts in front of these replicas, and yields its URL."""


def learning(targets: Targets, urls: list[str]) -> AbstractContextManager[str]:
    settings = {"TARGET_TTFT": str(targets.ttft_s), "TARGET_TPOT": str(targets.tpot_s)}
    return gateway({"REPLICAS": ",".join(urls), **settings})


@contextmanager
def capped(cap: int, age_s: float, urls: list[str]) -> Iterator[str]:
    lines = "  option http-no-delay\n"  # Without it, tokens are held for up to 200 ms.
    lines += f"  timeout queue {round(1000 * age_s)}ms\n  default-server maxconn {cap}\n"
    with processes.haproxy([urlsplit(url).port for url in urls], lines) as server:
        yield f"http://127.0.0.1:{server.port}"


def play(requests: Sequence[Request], targets: Targets, urls: list[str], proxy: Proxy) -> int:
    """Return how many requests were good."""
    with TemporaryDirectory() as scratch, proxy(urls) as url:
        schedule, run = Path(scratch, "schedule.jsonl"), Path(scratch, "run")
        write_schedule(requests, schedule)
        judged_by = ("--ttft", targets.ttft_s, "--tpot", targets.tpot_s)
        kneegate("load", schedule, "--url", url, "--out", run, "--metrics", urls[0], *judged_by)
        return summary(run)["good"]


def play_simulated(requests: Sequence[Request], proxy: Proxy) -> int:
    with simulator(replicas=2) as urls:
        return play(requests, TARGETS, urls, proxy)


def show(name: str, requests: int, ours: int, theirs: dict[tuple[int, float], int]) -> None:
    tried = "; ".join(f"{good} at {cap}, {age_s:g} s" for (cap, age_s), good in theirs.items())
    print_row(name, requests, ours, tried, f"{ours / max(theirs.values()):.2f}")


def best_cap(requests: Sequence[Request]) -> Setting:
    case = Case(requests, [L4] * 2, Terms(TARGETS), requests[-1].offset_s)
    return case.best_setting(families(requests, TARGETS)[CAP])[0]


def simulated(options: argparse.Namespace) -> None:
    started = []
    schedules = {
        name: workload(options.data, options.seed, options.duration)
        for name, workload in OVERLOADS.items()
    }
    tuned = {name: best_cap(requests) for name, requests in schedules.items()}
    with ThreadPoolExecutor(options.at_once) as pool:
        for name, requests in schedules.items():
            start, best = partial(pool.submit, play_simulated, requests), tuned[name]
            settings = [(best["cap"] + step, max(0.01, best["max_age_s"])) for step in (-1, 0, 1)]
            theirs = {each: start(partial(capped, *each)) for each in settings}
            started.append((name, len(requests), start(partial(learning, TARGETS)), theirs))
        for name, planned, ours, theirs in started:
            show(name, planned, ours.result(), {key: run.result() for key, run in theirs.items()})


def real(options: argparse.Namespace) -> None:
    requests = of_row("chat-l4", options.rate)(options.data, options.seed, options.duration)
    requests = resized(requests, options.scale, options.scale)
    targets = Targets(options.ttft, options.tpot)
    run = partial(play, requests, targets, [options.engine])
    settings = [(cap, targets.ttft_s / 4) for cap in options.caps]
    theirs = {each: run(partial(capped, *each)) for each in settings}
    cap = max(theirs, key=theirs.__getitem__)[0]
    for age_s in (targets.ttft_s / 20, targets.ttft_s / 2):
        theirs[cap, age_s] = run(partial(capped, cap, age_s))
    name = f"Azure lengths × {options.scale:g}"
    show(name, len(requests), run(partial(learning, targets)), theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory with the public traces")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--duration", type=duration, default=300)
    parser.add_argument("--at-once", type=int, default=8, help="simulated runs side by side")
    engine = parser.add_argument_group("a real engine on loopback")
    engine.add_argument("--engine", metavar="URL")
    engine.add_argument("--rate", type=float, default=4, help="requests a second")
    engine.add_argument("--scale", type=float, default=1 / 8, help="of the trace's lengths")
    engine.add_argument("--ttft", type=duration, default=1)
    engine.add_argument("--tpot", type=duration, default=0.05)
    engine.add_argument("--caps", type=int, nargs="+", default=[1, 2, 3, 4])
    options = parser.parse_args()
    print_header("Workload", "Requests", "kneegate: good", "HAProxy: good at cap, age", "Ratio")
    (real if options.engine else simulated)(options)


if __name__ == "__main__":
    main()
