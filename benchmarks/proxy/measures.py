"""The figures that the tables are made of."""

import asyncio
import time
from typing import Any

import uvloop

from benchmarks.proxy import agent
from benchmarks.proxy.load import UNIQUE, answered, open_streams, wrk
from benchmarks.proxy.processes import Server


def request_us(server: Server, seconds: int, **load: Any) -> float:
    """Return the CPU time of one request."""
    before_s = server.cpu_s()
    with wrk(server.port, seconds, **load) as process:
        requests = answered(process)
    return (server.cpu_s() - before_s) / requests * 1e6


def turn_us(server: Server, seconds: int) -> float:
    """Return the CPU time of an agent's turn. No session has two under way."""
    sessions, turns = agent.SESSIONS, agent.turns(UNIQUE)
    return request_us(server, seconds, turns=turns, sessions=sessions, connections=sessions // 2)


def steady_request_us(server: Server, connections: int) -> float:
    """As `request_us`, less opening and closing the connections. It counts kneegate's log lines."""
    with wrk(server.port, 10, connections=connections) as process:
        readings = []
        for _ in range(2):
            time.sleep(4.5)
            readings.append((server.cpu_s(), server.output.read_bytes().count(b"\n")))
        answered(process)
    (before_s, before), (after_s, after) = readings
    return (after_s - before_s) / (after - before) * 1e6


def token_us(server: Server, seconds: float, streams: int = 400) -> float:
    """Return the CPU time of one token that reaches its caller, once all streams flow."""

    async def measure() -> float:
        async with open_streams(server.port, streams) as received:
            before_s, tokens = server.cpu_s(), received.tokens
            await asyncio.sleep(seconds)
            return (server.cpu_s() - before_s) / (received.tokens - tokens) * 1e6

    return uvloop.run(measure())
