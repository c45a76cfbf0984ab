"""CPU time and peak memory of the commands that read a request log, on made-up ones."""

import argparse
import gzip
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import orjson

from benchmarks.commands.running import cost, print_header, print_row

_DAY_S = 86_400
_FIRST_S = 1_800_000_000
_REFUSED_SHARE = 0.05
_LONGEST_PROMPT = 120_000


@dataclass(frozen=True)
class Traffic:
    """Sessions of so many turns. A prompt is the last one, its answer, and up to `added` more."""

    turns: int
    system: int
    task: int
    added: int
    pause_s: float
    flags: str
    """The replicas and targets to plan for."""


TRAFFIC = {
    "chat": Traffic(5, 0, 500, 200, 20, "--profile l4-qwen3-8b"),
    "agents": Traffic(45, 16_000, 3000, 2000, 15, "--profile h100x4-llama-70b --ttft 5s"),
}


def lines(traffic: Traffic, day: int, length_s: float, rate: float) -> Iterator[bytes]:
    """Yield sessions of ten principals. A refused turn is tried again a second later."""
    random = Random(day)
    for number in range(round(rate * length_s / traffic.turns)):
        at_s = _FIRST_S + _DAY_S * day + number * traffic.turns / rate
        line = {"route": "/v1/chat/completions", "principal": f"team-{random.randrange(10)}"}
        line |= {"model": "m", "class": "interactive", "session": f"{day:04x}{number:012x}"}
        cached = traffic.system
        prompt = cached + round(traffic.task * math.exp(random.gauss()))
        for turn in range(traffic.turns):
            id, output = f"{day:04x}{number:013x}{turn:02x}", random.randint(20, 300)
            line |= {"streamed": True, "body_bytes": 4 * prompt, "forecast_tokens": prompt + 150}
            tried = {}
            if random.random() < _REFUSED_SHARE:
                refusal = {"status": 503, "outcome": "refused", "forecast_prompt_tokens": prompt}
                yield orjson.dumps({"time": at_s, "id": f"{id}r", "total_ms": 0} | line | refusal)
                at_s, tried = at_s + 1, {"retry": 1}
            at_s += output / 20
            answer = {"status": 200, "outcome": "completed", "replica": f"r{number % 4}:8000"}
            answer |= {"prompt_tokens": prompt, "output_tokens": output, "cached_tokens": cached}
            head = {"time": round(at_s, 3), "id": id, "total_ms": output * 50}
            yield orjson.dumps(head | line | answer | tried)
            cached = prompt
            prompt = min(_LONGEST_PROMPT, prompt + output + random.randint(10, traffic.added))
            at_s += random.expovariate(1 / traffic.pause_s)


def write_logs(folder: Path, traffic: Traffic, length_s: float, rate: float) -> None:
    """Write a file for each day."""
    folder.mkdir()
    for day in range(math.ceil(length_s / _DAY_S)):
        of_day = lines(traffic, day, min(_DAY_S, length_s - day * _DAY_S), rate)
        with gzip.open(folder / f"{day}.log.gz", "wb", compresslevel=1) as file:
            file.writelines(line + b"\n" for line in of_day)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--traffic", choices=TRAFFIC, nargs="+", default=list(TRAFFIC), help="default: both")
    add("--rate", type=float, default=1.0, help="requests a second (1)")
    add("--minutes", type=int, nargs="+", default=[5, 7 * 24 * 60], help="default: 5, and a week")
    arguments = parser.parse_args()
    print_header("Traffic", "Requests", "`usage`", "`plan`", "`compare`")
    for name in arguments.traffic:
        traffic = TRAFFIC[name]
        commands = ("usage logs", f"plan logs {traffic.flags}", f"compare logs {traffic.flags}")
        for minutes in arguments.minutes:
            with TemporaryDirectory() as folder:
                write_logs(Path(folder, "logs"), traffic, 60 * minutes, arguments.rate)
                requests = round(arguments.rate * 60 * minutes / traffic.turns) * traffic.turns
                print_row(name, f"{requests:,}", *(cost(command, folder) for command in commands))


if __name__ == "__main__":
    main()
