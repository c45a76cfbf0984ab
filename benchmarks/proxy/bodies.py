"""The cost of each route and of large bodies, and how long each holds up the other streams.

    python -m benchmarks.proxy.bodies

The gateway runs in this process, so that a timer on its loop can see how much CPU time passes
between two turns. Every open stream waits that long.
"""

import asyncio
import base64
import os
import random
import time
from collections.abc import Iterator
from typing import Any

import orjson
import uvloop

from benchmarks.commands.running import print_header, print_row
from benchmarks.proxy import processes
from benchmarks.proxy.load import CHAT, CHAT_PATH, MODEL, QUESTION, SYSTEM, answered, wrk
from gateway.serve import calm_the_collector, running
from gateway.settings import Settings


def _text(size: int, sentence: str = 'He said, "The knee is where latency bends."\n') -> str:
    return sentence * (size // len(sentence.encode()))


def _chat(content: object, **fields: object) -> dict[str, object]:
    return {"model": MODEL, "messages": [{"role": "user", "content": content}], **fields}


def _images(count: int, total_bytes: int) -> list[object]:
    data = base64.b64encode(random.randbytes(total_bytes // count * 3 // 4)).decode()
    return [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}] * count


def _agent(turns: int) -> dict[str, object]:
    parameters = {"type": "object", "properties": {"path": {"description": _text(300)}}}
    tools = [{"type": "function", "function": {"name": "read", "parameters": parameters}}] * 20
    call = {"id": "1", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    turn = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": _text(1000)},
    ]
    return {"model": MODEL, "tools": tools, "messages": turn * turns}


def _cases() -> Iterator[tuple[str, str, dict[str, Any]]]:
    model, ids = {"model": MODEL}, [random.randrange(100_000) for _ in range(128_000)]
    yield "Chat", CHAT_PATH, CHAT
    yield "Completion", "/v1/completions", model | {"prompt": SYSTEM + QUESTION}
    yield "Response", "/v1/responses", model | {"instructions": SYSTEM, "input": QUESTION}
    yield "Message", "/v1/messages", _chat(QUESTION, system=SYSTEM, max_tokens=128)
    yield "SGLang's /generate", "/generate", {"text": SYSTEM + QUESTION}
    yield "One embedding", "/v1/embeddings", model | {"input": QUESTION}
    yield "2,048 embeddings", "/v1/embeddings", model | {"input": [_text(500)] * 2048}
    yield "Agent, 200 tool calls", CHAT_PATH, _agent(200)
    yield "128,000 token ids", "/v1/completions", model | {"prompt": ids}
    for size in (100_000, 1_000_000, 4_000_000):
        yield "Long prompt", CHAT_PATH, _chat(_text(size))
    yield "Long prompt in Japanese", CHAT_PATH, _chat(_text(10**6, "遅延が曲がる点を膝と呼ぶ。"))
    yield "Long prompt, a field dropped", CHAT_PATH, _chat(_text(10**6), priority=-1)
    yield "Text at the body limit", CHAT_PATH, _chat(_text(30 * 10**6))
    yield "900,000 empty messages", CHAT_PATH, model | {"messages": [{}] * 900_000}
    for count, size in ((1, 2 * 10**6), (1, 20 * 10**6), (100, 20 * 10**6)):
        yield f"{count} image{'s' * (count > 1)}", CHAT_PATH, _chat(_images(count, size))


async def _measure(port: int, path: str, document: object) -> tuple[float, float]:
    """Return the CPU seconds of a request, and the longest turn of the loop."""
    longest_s = 0.0
    with wrk(port, 3, document, path, connections=1) as load:
        os.sched_setaffinity(0, [processes.PROXY_CORE])
        before_s, turned_at = time.process_time(), time.thread_time()
        while load.poll() is None:
            await asyncio.sleep(0.001)
            longest_s = max(longest_s, time.thread_time() - turned_at)
            turned_at = time.thread_time()
        cost_s = (time.process_time() - before_s) / answered(load)
    processes.keep_off_the_proxys_core()
    await asyncio.sleep(0.3)  # Its last request may still be under way.
    return cost_s, longest_s


async def _run(ports: list[int]) -> None:
    settings: Any = {"listen": "127.0.0.1:0", "admin_listen": "127.0.0.1:0", "request_log": False}
    settings["replicas"] = ",".join(f"127.0.0.1:{port}" for port in ports)
    async with running(Settings(**settings)) as gateway:
        calm_the_collector()
        while not all(replica.serving for replica in gateway.gate.fleet.replicas.values()):
            await asyncio.sleep(0.05)
        print_header("Request", "Size (KB)", "CPU (ms)", "Longest pause (ms)")
        for name, path, document in _cases():
            cost_s, pause_s = await _measure(gateway.endpoint.port, path, document)
            size_kb = len(orjson.dumps(document)) / 1000
            print_row(name, f"{size_kb:,.0f}", f"{cost_s * 1000:.2f}", f"{pause_s * 1000:.1f}")


if __name__ == "__main__":
    processes.keep_off_the_proxys_core()
    with processes.replicas() as replica_ports:
        uvloop.run(_run(replica_ports))
