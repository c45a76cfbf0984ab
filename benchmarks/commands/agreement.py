"""Goodput of `replay` beside that of `load` through a live gateway and `sim`.

The last column shows how much a case itself moves when step times vary a little.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.commands.running import (
    gateway,
    kneegate,
    print_header,
    print_row,
    simulator,
    summary,
)

CHAT = "--prompt-tokens 800:0.8 --output-tokens 130:0.5 --max-tokens 1024"
FCFS = {"KNEE": "12", "QUEUE_MAX_AGE": "1s"}
PRINCIPALS = """
[principals.flood]
keys = ["sk-flood"]
max_concurrent = 12
[principals.modest]
keys = ["sk-modest"]
"""


@dataclass(frozen=True)
class Case:
    name: str
    schedule: str
    settings: dict[str, str]
    principals: bool = False


CASES = (
    Case("Uniform 512/128 at 2/s, default settings", "spread --rate 2", {}),
    Case("Uniform at 6/s, knee 12, age 1 s", "spread --rate 6", FCFS),
    Case("Chat in bursts at 3/s, knee 12, age 1 s", f"burst --rate 3 --width 15 {CHAT}", FCFS),
    Case(
        "A flood at 6/s, held to its limit",
        "spread --rate 6 --principal flood:5 --principal modest",
        FCFS,
        principals=True,
    ),
    Case(
        "Three-turn conversations at 0.7/s, knee 12, age 1 s",
        "spread --rate 0.7 --turns 3 --think 2s --output-tokens 60",
        FCFS,
    ),
    Case(
        "Chat at 4/s, targets 2 s and 100 ms",
        f"spread --rate 4 {CHAT}",
        {"TARGET_TTFT": "2s", "TARGET_TPOT": "100ms"},
    ),
)


def measure(case: Case, duration_s: float, seed: int) -> list[object]:
    with TemporaryDirectory() as scratch, simulator(replicas=2) as urls:
        folder = Path(scratch)
        schedule, principals = folder / "schedule.jsonl", folder / "principals.toml"
        forced = [] if "--max-tokens" in case.schedule else ["--force-lengths"]
        flags = ("--duration", duration_s, "--seed", seed, *forced, "--out", schedule)
        kneegate("schedule", *case.schedule.split(), *flags)
        settings = {**case.settings, "REPLICAS": ",".join(urls)}
        keys: tuple[object, ...] = ()
        if case.principals:
            principals.write_text(PRINCIPALS)
            settings["PRINCIPALS_FILE"], keys = str(principals), ("--principals", principals)
        with gateway(settings) as url:
            kneegate("load", schedule, "--url", url, "--out", folder / "live", *keys)
        kneegate("replay", schedule, "--out", folder / "replay", settings=settings)
        shake = ("--jitter", 0.01, "--repeat", 5, "--out", folder / "shaken")
        kneegate("replay", schedule, *shake, settings=settings)
        live, replayed = summary(folder / "live"), summary(folder / "replay")
        shaken = [summary(run)["good"] for run in (folder / "shaken").iterdir()]
    return [
        case.name,
        live["planned"],
        *(f"{run['goodput_per_s']:.2f} ({run['good']})" for run in (live, replayed)),
        f"{replayed['goodput_per_s'] / live['goodput_per_s'] - 1:+.1%}",
        f"{min(shaken)} to {max(shaken)}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--duration", type=float, default=90, help="seconds of arrivals")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with ThreadPoolExecutor(len(CASES)) as pool:
        rows = list(pool.map(lambda case: measure(case, arguments.duration, arguments.seed), CASES))
    print_header(
        "Case", "Requests", "Live goodput (count)", "Replay", "Difference", "Replays with 1% jitter"
    )
    for row in rows:
        print_row(*row)


if __name__ == "__main__":
    main()
