"""CPU time and peak memory of reading a made-up request log of a day, and of several."""

import argparse
import gzip
import math
from collections.abc import Iterator
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import orjson

from benchmarks.commands.running import print_header, print_row
from benchmarks.commands.timing import cost

_DAY_S = 86_400
_FIRST_S = 1_800_000_000
_TURNS = 5
_REFUSED_SHARE = 0.05


def day_of_lines(day: int, rate: float) -> Iterator[bytes]:
    """Yield conversations of ten principals. A refused turn is tried again a second later."""
    random = Random(day)
    for number in range(round(rate * _DAY_S / _TURNS)):
        at_s = _FIRST_S + _DAY_S * day + number * _TURNS / rate
        line = {"route": "/v1/chat/completions", "principal": f"team-{random.randrange(10)}"}
        line |= {"model": "m", "class": "interactive", "session": f"{day:04x}{number:012x}"}
        cached, prompt = 0, round(500 * math.exp(random.gauss()))
        for turn in range(_TURNS):
            id, output = f"{day:04x}{number:014x}{turn}", random.randint(20, 300)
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
            cached, prompt = prompt, prompt + output + random.randint(10, 200)
            at_s += random.expovariate(1 / 20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=float, default=1.0, help="requests a second (1)")
    parser.add_argument("--days", type=int, nargs="+", default=[1, 7], help="default: 1 7")
    arguments = parser.parse_args()
    print_header("Days", "Requests", "`usage`", "`schedule import`", "The same, `--busiest 1h`")
    importing = "schedule import logs --out s.jsonl"
    for days in arguments.days:
        with TemporaryDirectory() as folder:
            (logs := Path(folder, "logs")).mkdir()
            for day in range(days):
                with gzip.open(logs / f"{day}.log.gz", "wb", compresslevel=1) as file:
                    file.writelines(line + b"\n" for line in day_of_lines(day, arguments.rate))
            commands = ("usage logs --by day", importing, f"{importing} --busiest 1h")
            requests = round(arguments.rate * _DAY_S * days)
            print_row(days, f"{requests:,}", *(cost(command, folder) for command in commands))


if __name__ == "__main__":
    main()
