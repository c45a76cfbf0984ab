"""Traffic that overloads two L4s. Each takes a seed and is never told to the gateway."""

from collections.abc import Callable
from pathlib import Path

from gateway.loadtest.answers import undeclared
from gateway.loadtest.schedule import Request
from gateway.loadtest.scoreboard.rows import ROWS
from gateway.loadtest.workloads import Lengths, Traffic, generate, poisson

DURATION_S = 300
CHAT = Traffic(Lengths(800, 0.8), Lengths(130, 0.8))
UNIFORM = Traffic(Lengths(512), Lengths(128))


def chat(data: Path, seed: int, duration_s: float = DURATION_S) -> list[Request]:
    return undeclared(generate(poisson(4, duration_s, seed), [CHAT], seed))


def of_row(name: str, rate: float) -> Callable[..., list[Request]]:
    return lambda data, seed, duration_s=DURATION_S: undeclared(
        ROWS[name].workload(data, rate, duration_s, seed)
    )


azure = of_row("chat-l4", 4)

OVERLOADS = {
    "Azure lengths": azure,
    "Log-normal chat": chat,
    "Chat, then documents": of_row("shift", 4),
    "Uniform 512/128": of_row("equal", 8),
}
