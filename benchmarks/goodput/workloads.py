"""The traffic that goodput is judged on. Each takes a seed and is never told to the gateway."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from random import Random

from gateway.loadtest.schedule import Request
from gateway.loadtest.traces import read_schedule
from gateway.loadtest.workloads import Lengths, Traffic, generate, poisson

DURATION_S = 300
CHAT = Traffic(Lengths(800, 0.8), Lengths(130, 0.8))
DOCUMENTS = Traffic(Lengths(2000, 0.8), Lengths(40, 0.8))
UNIFORM = Traffic(Lengths(512), Lengths(128))

Workload = Callable[[Path, int, float, float], list[Request]]
"""From the data directory, a seed, a multiple of the usual rate and a duration."""

read_trace = cache(read_schedule)


def azure(data: Path, seed: int, scale: float = 1, duration_s: float = DURATION_S) -> list[Request]:
    rows, random = read_trace(data / "azure_2023_conv.csv"), Random(seed)
    return [
        replace(random.choice(rows), id=f"r{index}", offset_s=offset_s)
        for index, offset_s in enumerate(poisson(4 * scale, duration_s, seed))
    ]


def chat(data: Path, seed: int, scale: float = 1, duration_s: float = DURATION_S) -> list[Request]:
    return generate(poisson(4 * scale, duration_s, seed), [CHAT], seed)


def shift(data: Path, seed: int, scale: float = 1, duration_s: float = DURATION_S) -> list[Request]:
    offsets_s = poisson(4 * scale, duration_s, seed)
    half = sum(offset_s < duration_s / 2 for offset_s in offsets_s)
    before = generate(offsets_s[:half], [CHAT], seed)
    return before + generate(offsets_s[half:], [DOCUMENTS], seed, id_prefix="d")


def uniform(
    data: Path, seed: int, scale: float = 1, duration_s: float = DURATION_S
) -> list[Request]:
    return generate(poisson(8 * scale, duration_s, seed), [UNIFORM], seed)


def mooncake(data: Path, seed: int) -> list[Request]:
    """Return ten minutes of the trace, from a start that the seed picks."""
    rows = read_trace(data / "mooncake_conversation.jsonl")
    start_s = Random(seed).uniform(0, rows[-1].offset_s - 600)
    return [
        replace(row, offset_s=row.offset_s - start_s)
        for row in rows
        if 0 <= row.offset_s - start_s < 600
    ]


def with_hidden_lengths(requests: list[Request]) -> list[Request]:
    """Declare a limit far above each answer, as most clients do."""
    return [replace(each, max_tokens=max(4096, each.output_tokens + 1)) for each in requests]


OVERLOADS: dict[str, Workload] = {
    "Azure lengths": azure,
    "Log-normal chat": chat,
    "Chat, then documents": shift,
    "Uniform 512/128": uniform,
}
