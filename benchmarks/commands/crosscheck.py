"""`load` beside `vllm bench serve`: the same users and lengths, on the same simulated server."""

import argparse
import json
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.commands.running import kneegate, print_header, print_row, simulator, summary

PROMPT_TOKENS, OUTPUT_TOKENS, EACH = 512, 128, 3
FIGURES = {
    "Mean first output, ms": ("mean_ttft_ms", "dispatch_ttft_s", "mean"),
    "P99 first output, ms": ("p99_ttft_ms", "dispatch_ttft_s", "p99"),
    "Mean time per token, ms": ("mean_tpot_ms", "tpot_s", "mean"),
    "Median gap, ms": ("median_itl_ms", "gap_s", "p50"),
    "P99 gap, ms": ("p99_itl_ms", "gap_s", "p99"),
}


def ours(url: str, users: int, folder: Path) -> dict[str, float]:
    schedule = folder / "users.jsonl"
    lengths = (
        "--prompt-tokens",
        PROMPT_TOKENS,
        "--output-tokens",
        OUTPUT_TOKENS,
        "--force-lengths",
    )
    kneegate("schedule", "users", "--users", users, "--each", EACH, *lengths, "--out", schedule)
    kneegate("load", schedule, "--url", url, "--out", folder / "run")
    run = summary(folder / "run")
    figures = {name: 1000 * run[field][part] for name, (_, field, part) in FIGURES.items()}
    return {"Output tokens/s": run["output_tokens_per_s"], **figures}


def theirs(url: str, users: int, folder: Path, vllm: str, tokenizer: str) -> dict[str, float]:
    flags = {
        "base-url": url,
        "model": "simulated",
        "tokenizer": tokenizer,
        "dataset-name": "random",
        "random-input-len": PROMPT_TOKENS,
        "random-output-len": OUTPUT_TOKENS,
        "num-prompts": users * EACH,
        "max-concurrency": users,
        "result-filename": folder / "vllm.json",
    }
    options = [f"--{flag}={value}" for flag, value in flags.items()]
    command = [vllm, "bench", "serve", "--ignore-eos", "--save-result", *options]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    run = json.loads((folder / "vllm.json").read_text())
    figures = {name: run[field] for name, (field, _, _) in FIGURES.items()}
    return {"Output tokens/s": run["output_throughput"], **figures}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", default="vllm", help="the vllm command")
    parser.add_argument("--tokenizer", required=True, help="a model's directory, for its prompts")
    parser.add_argument("--url", help="a server of your own, in place of a simulated L4")
    parser.add_argument("--users", type=int, default=32)
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch, simulator(replicas=1) as [simulated]:
        url, folder = arguments.url or simulated, Path(scratch)
        peer = theirs(url, arguments.users, folder, arguments.vllm, arguments.tokenizer)
        own = ours(url, arguments.users, folder)
    print_header("Figure", "`load`", "`vllm bench serve`", "Difference")
    for name, value in own.items():
        print_row(name, f"{value:,.1f}", f"{peer[name]:,.1f}", f"{value / peer[name] - 1:+.1%}")


if __name__ == "__main__":
    main()
