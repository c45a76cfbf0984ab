"""Prints the goodput table: the median and the worst of three seeds, in virtual time."""

import argparse
from pathlib import Path
from statistics import median

from benchmarks.goodput.rows import ROWS, SEEDS, Figure


def line(row: str, figures: tuple[Figure, ...]) -> str:
    first, values = figures[0], [figure.value for figure in figures]
    middle, worst, goal = median(values), min(values), ""
    if first.at_most is not None:
        worst = max(values)
        goal = f"≤ {first.at_most:g}" + ", missed" * (middle > first.at_most)
    elif first.at_least is not None:
        goal = f"≥ {first.at_least:g}" + ", missed" * (middle < first.at_least)
    return f"| {row} | {first.name} | {middle:.3g} | {worst:.3g} | {goal} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory with the public traces")
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--rows", nargs="+", default=[""], help="only rows that end so")
    options = parser.parse_args()
    print("| Workload | Figure | Median | Worst | Goal |\n|---|---|---|---|---|")
    for name, row in ROWS.items():
        if name.endswith(tuple(options.rows)):
            by_seed = [list(row(options.data, seed)) for seed in options.seeds]
            for index, figures in enumerate(zip(*by_seed, strict=True)):
                print(line("" if index else name, figures), flush=True)


main()
