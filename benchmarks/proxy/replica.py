"""Replicas that answer at once, or stream a token every step, and look like vLLM to a probe.

python -m benchmarks.proxy.replica STEP_SECONDS PORT...
"""

import asyncio
import sys
from functools import cache
from typing import cast

import httptools
import orjson
import uvloop

MODEL = "bench"

_ENVELOPE = {"id": "chatcmpl-9a3f50b203f4444d", "created": 1798881761, "model": MODEL}
_METRICS = b"""\
vllm:num_requests_running{engine="0"} 0.0
vllm:num_requests_waiting{engine="0"} 0.0
vllm:kv_cache_usage_perc{engine="0"} 0.0
vllm:num_preemptions_total{engine="0"} 0.0
vllm:cache_config_info{block_size="16",engine="0",num_gpu_blocks="%d"} 1.0
"""
_POOL_BLOCKS = 62_500  # A million tokens.


def _whole(body: bytes, status: bytes = b"200 OK", kind: bytes = b"application/json") -> bytes:
    head = b"HTTP/1.1 %b\r\ndate: Sat, 02 Jan 2027 09:22:41 GMT\r\nserver: uvicorn\r\n" % status
    return head + b"content-length: %d\r\ncontent-type: %b\r\n\r\n%b" % (len(body), kind, body)


def _chunk(choices: list[object], **more: object) -> bytes:
    document = _ENVELOPE | {"object": "chat.completion.chunk", "choices": choices} | more
    event = b"data: %b\n\n" % orjson.dumps(document)
    return b"%x\r\n%b\r\n" % (len(event), event)


def _delta(delta: object, finish_reason: str | None = None) -> bytes:
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
    return _chunk([choice | {"token_ids": None}])


_MESSAGE = {"role": "assistant", "content": "word " * 64}
_CHOICE = {"index": 0, "message": _MESSAGE, "logprobs": None, "finish_reason": "stop"}
_STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream; charset=utf-8\r\n"
    b"transfer-encoding: chunked\r\n\r\n" + _delta({"role": "assistant", "content": ""})
)
_TOKEN = _delta({"content": " word"})
_CARD = {"id": MODEL, "object": "model", "owned_by": "vllm", "max_model_len": 1_000_000}
_PAGES = {
    b"/v1/models": _whole(orjson.dumps({"object": "list", "data": [_CARD]})),
    b"/health": _whole(b"{}"),
    b"/metrics": _whole(_METRICS % _POOL_BLOCKS, kind=b"text/plain"),
}
_NOT_FOUND = _whole(b"{}", b"404 Not Found")

_streams: set[asyncio.Transport] = set()  # Each runs until its caller leaves.


@cache
def _answer(prompt_tokens: int) -> bytes:
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": 64}
    usage["total_tokens"] = sum(usage.values())
    fields = {"object": "chat.completion", "choices": [_CHOICE], "usage": usage}
    return _whole(orjson.dumps(_ENVELOPE | fields))


class _Connection(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._parser = httptools.HttpRequestParser(self)
        self._streamed = False

    def connection_lost(self, exc: Exception | None) -> None:
        _streams.discard(self._transport)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._url, self._body_bytes = url, 0

    def on_body(self, body: bytes) -> None:
        self._body_bytes += len(body)
        self._streamed |= b'"stream":true' in body or b'"stream": true' in body

    def on_message_complete(self) -> None:
        if self._parser.get_method() != b"POST":
            self._transport.write(_PAGES.get(self._url, _NOT_FOUND))
        elif self._streamed:
            self._transport.write(_STREAM_HEAD + _TOKEN)
            _streams.add(self._transport)
        else:
            self._transport.write(_answer(self._body_bytes // 4))


async def _serve(step_s: float, ports: list[int]) -> None:
    loop = asyncio.get_running_loop()
    for port in ports:
        await loop.create_server(_Connection, "127.0.0.1", port, backlog=4096)
    due = loop.time()
    while True:
        due = max(due + step_s, loop.time())
        await asyncio.sleep(due - loop.time())
        for transport in _streams:
            if not transport.is_closing() and not transport.get_write_buffer_size():
                transport.write(_TOKEN)


if __name__ == "__main__":
    uvloop.run(_serve(float(sys.argv[1]), [int(port) for port in sys.argv[2:]]))
