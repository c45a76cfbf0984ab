"""Draws the README's plot, and prints who pays: service by prompt length, on Azure lengths."""

import argparse
from collections import Counter
from pathlib import Path
from statistics import fmean

from benchmarks.commands.running import print_header, print_row
from benchmarks.goodput.baseline import least_connections, tune
from benchmarks.goodput.rows import KNEEGATE, L4, SEEDS
from benchmarks.goodput.workloads import azure
from gateway.loadtest.plots import line_chart
from gateway.loadtest.replay import replay
from gateway.loadtest.runs import Run

CAPS = range(2, 31)


def plot(schedules: list, ages_s: list[float], ours: list[Run]) -> str:
    def capped(cap: int) -> float:
        return fmean(
            replay(requests, [L4] * 2, least_connections(cap, age_s)).summary.total.goodput_per_s
            for requests, age_s in zip(schedules, ages_s, strict=True)
        )

    learned = fmean(run.summary.total.goodput_per_s for run in ours)
    return line_chart(
        "Requests a second on target (simulated: two L4s, Azure lengths)",
        {
            "kneegate, given the targets": [(CAPS[0], learned), (CAPS[-1], learned)],
            "a fixed cap": [(cap, capped(cap)) for cap in CAPS],
        },
        "cap for each replica",
        y_marks={"offered": 4},
    )


def print_who_pays(theirs: list[Run], ours: list[Run]) -> None:
    counts: Counter[tuple[str, ...]] = Counter()
    for side, runs in (("theirs", theirs), ("ours", ours)):
        for run in runs:
            for band, service in run.summary.by_prompt_length.items():
                counts[band, side, "planned"] += service.planned
                counts[band, side, "answered"] += service.outcomes["completed"]
                counts[band, side, "good"] += service.good
    print_header(
        *("Prompt tokens", "Requests", "Baseline: answered", "on target"),
        *("kneegate: answered", "on target"),
    )
    for band in sorted({band for band, *_ in counts}, key=lambda band: int(band.split("-")[0])):
        planned = counts[band, "ours", "planned"]
        shares = [
            f"{counts[band, side, what] / planned:.0%}"
            for side in ("theirs", "ours")
            for what in ("answered", "good")
        ]
        print_row(band, planned, *shares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory with the public traces")
    parser.add_argument("--out", type=Path, default=Path("docs/goodput.svg"))
    options = parser.parse_args()
    schedules = [azure(options.data, seed) for seed in SEEDS]
    tuned = [tune(requests, [L4] * 2) for requests in schedules]
    ours = [replay(requests, [L4] * 2, KNEEGATE) for requests in schedules]
    print_who_pays([each.run for each in tuned], ours)
    options.out.write_text(plot(schedules, [each.age_s for each in tuned], ours))


if __name__ == "__main__":
    main()
