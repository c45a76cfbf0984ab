"""CPU time and peak memory of the offline commands, on a whole trace or many times that."""

import argparse
from datetime import datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import orjson

from benchmarks.commands.running import cost, print_header, print_row

ENGINES = {
    "azure_2023_conv.csv": "--profile l4-qwen3-8b",
    "mooncake_conversation.jsonl": "--profile a100-qwen3-8b --context-tokens 131072",
}
TARGETS = "--target-ttft 2s --target-tpot 100ms"
# A sixth of Mooncake's prompts take over 2 s on an idle replica, so no fleet reaches 95%.
SHARES = {"azure_2023_conv.csv": "95%", "mooncake_conversation.jsonl": "80%"}
_HASH_IDS_PER_HOUR = 10**6


def write_hours(trace: Path, hours: int, copy: Path) -> None:
    """Repeat an hour's trace. The hours share no prompts."""
    lines = trace.read_text().splitlines()
    with copy.open("w") as file:
        if trace.suffix == ".csv":
            print(lines.pop(0), file=file)
        for hour in range(hours):
            for line in lines:
                later = _azure_line if trace.suffix == ".csv" else _mooncake_line
                print(later(line, hour), file=file)


def _azure_line(line: str, hour: int) -> str:
    stamp, _, rest = line.partition(",")
    return f"{datetime.fromisoformat(stamp) + timedelta(hours=hour)},{rest}"


def _mooncake_line(line: str, hour: int) -> str:
    row = orjson.loads(line)
    row["timestamp"] += hour * 3_600_000
    row["hash_ids"] = [hour * _HASH_IDS_PER_HOUR + each for each in row["hash_ids"]]
    return orjson.dumps(row).decode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the directory with the traces")
    parser.add_argument("--hours", type=int, default=1, help="how many times to repeat each")
    parser.add_argument("--trace", choices=ENGINES, action="append", help="default: both")
    parser.add_argument("--plan", action="store_true", help="also `plan`")
    arguments = parser.parse_args()
    names = ["schedule", "replay", "report", *["plan"] * arguments.plan]
    print_header("Trace", "Hours", *(f"`{name}`" for name in names))
    for trace in arguments.trace or ENGINES:
        commands = {
            "schedule": f"schedule import {trace} --out s.jsonl",
            "replay": f"replay s.jsonl --sim-replicas 8 {ENGINES[trace]} {TARGETS} --out run",
            "report": "report run",
            "plan": f"plan s.jsonl {ENGINES[trace]} --share {SHARES[trace]}",
        }
        with TemporaryDirectory() as folder:
            write_hours(arguments.data / trace, arguments.hours, Path(folder, trace))
            print_row(trace, arguments.hours, *(cost(commands[name], folder) for name in names))


if __name__ == "__main__":
    main()
