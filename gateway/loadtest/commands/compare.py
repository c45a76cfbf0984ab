"""`kneegate compare`: three admission rules on spread and burst arrivals, in virtual time."""

import argparse
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from gateway.errors import UsageError
from gateway.loadtest import runs, workloads
from gateway.loadtest.commands import options
from gateway.loadtest.commands.options import positive, positive_seconds, whole
from gateway.loadtest.commands.playing import INTERRUPTED_STATUS
from gateway.loadtest.comparison import Comparison, Table, aligned, as_text
from gateway.loadtest.fronts import Front, Gateways, NoGateway
from gateway.loadtest.onlookers import Progress
from gateway.loadtest.page import report_page
from gateway.loadtest.replay import replay
from gateway.loadtest.schedule import MAX_REQUESTS, Request, schedule_hash, write_schedule
from gateway.loadtest.traces import read_schedule
from gateway.loadtest.trial import Terms
from gateway.loadtest.workloads import Lengths, Traffic
from gateway.simulator.profile import Profile
from gateway.simulator.profile_file import add_profile_arguments, profile_from_arguments
from policies.principal import Principal
from policies.rules import Rules

_QUESTIONS = Traffic(Lengths(300, 0.6), Lengths(100, 0.5), class_name="question")
_MIX = (
    replace(_QUESTIONS, principal="planning"),
    replace(_QUESTIONS, principal="support"),
    Traffic(Lengths(1200, 0.5), Lengths(200, 0.4), "archive", class_name="summary", share=2),
)
_BURST_EVERY_S = 30.0
_BURST_WIDTH_S = 10.0


def main(argv: list[str]) -> int:
    arguments = _parser().parse_args(argv)
    profile = profile_from_arguments(arguments)
    if arguments.rate * arguments.duration > MAX_REQUESTS:
        raise UsageError(f"--rate times --duration is more than {MAX_REQUESTS:,} requests")
    comparisons = []
    for title, seed, requests in _schedules(arguments):
        comparisons.append(_compare(title, seed, requests, profile, arguments))
        if seed == 0:
            print(as_text(comparisons[-1]), end="\n\n")
        if interrupted := any(run.interrupted for run in comparisons[-1].runs.values()):
            break
    overview = _overview(
        [each for each in comparisons if len(each.runs) == len(comparisons[0].runs)]
    )
    print(*aligned(overview), sep="\n")
    page = arguments.out / "report.html"
    with options.writing(page):
        page.write_text(report_page(comparisons, overview), encoding="utf-8")
    print(f"Plots, and every repetition: {page}")
    return INTERRUPTED_STATUS if interrupted else 0


def _schedules(arguments: argparse.Namespace) -> Iterator[tuple[str, int, list[Request]]]:
    own = read_schedule(arguments.schedule) if arguments.schedule else None
    for seed in range(arguments.repeat or (1 if own else 3)):
        offsets_s = workloads.poisson(arguments.rate, arguments.duration, seed)
        if not (spread := own or workloads.generate(offsets_s, _MIX, seed)):
            raise UsageError("no request arrives in that time: raise --rate or --duration")
        yield f"Spread {seed + 1}", seed, spread
        offsets_s = workloads.bursts((r.offset_s for r in spread), _BURST_EVERY_S, _BURST_WIDTH_S)
        burst = [replace(r, offset_s=round(s, 6)) for r, s in zip(spread, offsets_s, strict=True)]
        yield f"Burst {seed + 1}", seed, burst


def _compare(
    title: str, seed: int, requests: list[Request], profile: Profile, arguments: argparse.Namespace
) -> Comparison:
    folder = arguments.out / _folder_name(title)
    terms = Terms(options.targets(arguments), timeout_s=arguments.timeout)
    shared = {"replicas": arguments.replicas, "timeout_s": terms.timeout_s, "seed": seed}
    sha256 = schedule_hash(requests)
    results, abouts = {}, {}
    with options.writing(folder):
        write_schedule(requests, folder / f"schedule-{sha256[:16]}.jsonl")
        for name, front, settings in _candidates(requests, arguments):
            about = runs.About(name, sha256, True, settings | shared | asdict(profile))
            runs.make_room(directory := folder / _folder_name(name))
            with Progress(f"{title}, {name}") as progress:
                profiles = [profile] * arguments.replicas
                run = replay(requests, profiles, front, terms, seed=seed, onlooker=progress)
                runs.write_run(directory, about, run)
            results[name], abouts[name] = run, about
            if run.interrupted:
                break
    return Comparison(title, results, abouts)


def _candidates(
    requests: Sequence[Request], arguments: argparse.Namespace
) -> list[tuple[str, Front, dict[str, object]]]:
    names = {request.principal for request in requests}
    equal_share = math.ceil(arguments.knee * arguments.replicas / len(names))
    limit = arguments.max_concurrent or equal_share
    fcfs = Gateways(Rules(queue_max_age_s=arguments.max_age), knee=arguments.knee)
    limited = replace(fcfs, principals={n: Principal(n, max_concurrent=limit) for n in names})
    settings = {"knee": arguments.knee, "queue_max_age_s": arguments.max_age}
    return [
        ("no gateway", NoGateway(), {}),
        ("FCFS", fcfs, settings),
        ("FCFS with limits", limited, settings | {"max_concurrent": limit}),
    ]


def _overview(comparisons: Sequence[Comparison]) -> Table:
    table = [["on target / completed / planned", *comparisons[0].runs]]
    for comparison in comparisons:
        totals = (summary.total for summary in comparison.summaries.values())
        cells = (f"{t.good:,} / {t.outcomes['completed']:,} / {t.planned:,}" for t in totals)
        table.append([comparison.title, *cells])
    return table


def _folder_name(title: str) -> str:
    return re.sub(r"\W+", "-", title.lower())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kneegate compare",
        description="Compare no gateway, FCFS with a maximum age, and the same with limits for "
        "each principal, on spread and on burst arrivals. It runs in virtual time.",
    )
    add = parser.add_argument
    add("--out", type=Path, default="comparison", metavar="DIR", help="default: %(default)s")
    add("--schedule", type=Path, metavar="FILE", help="your own traffic, in place of three teams")
    add("--rate", type=positive, default=3.0, help="the teams' requests a second (3)")
    add("--duration", type=positive_seconds, default=300.0, metavar="TIME", help="of that (5m)")
    add("--repeat", type=whole(100), metavar="N", help="repetitions (3; 1 with --schedule)")
    add("--replicas", type=whole(1024), default=2, metavar="N", help="simulated replicas (2)")
    add("--knee", type=whole(10**6), default=16, metavar="N", help="most in flight on each (16)")
    add("--max-age", type=positive_seconds, default=1.0, metavar="TIME", help="longest wait (1s)")
    add(
        "--max-concurrent",
        type=whole(10**6),
        metavar="N",
        help="most in flight for one principal (an equal share of all the knees)",
    )
    add("--timeout", type=positive_seconds, default=120.0, metavar="TIME", help="of clients (2m)")
    options.add_targets(parser)
    add_profile_arguments(parser)
    return parser
