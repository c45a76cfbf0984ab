"""A replica whose every answer a test can script."""

import asyncio
import json
from dataclasses import dataclass

from aiohttp import web

MODEL = "m"
DONE = b"data: [DONE]\n\n"


def event(document):
    return b"data: %b\n\n" % json.dumps(document, separators=(",", ":")).encode()


def token(text="word ", finish_reason=None):
    choice = {"index": 0, "delta": {"content": text}, "finish_reason": finish_reason}
    return event({"object": "chat.completion.chunk", "choices": [choice]})


def usage(prompt_tokens, output_tokens):
    return {"prompt_tokens": prompt_tokens, "completion_tokens": output_tokens}


def usage_event(prompt_tokens, output_tokens):
    return event({"choices": [], "usage": usage(prompt_tokens, output_tokens)})


def chat(text="hello", **fields):
    """Return the body of a chat request."""
    return {"model": MODEL, "messages": [{"role": "user", "content": text}], **fields}


@dataclass
class Received:
    request: web.BaseRequest
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    async def stream(self):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(self.request)
        return response

    async def hang_up(self, after=b""):
        """Send raw bytes, then close the connection."""
        self.request.transport.write(after)
        self.request.transport.close()
        await asyncio.Future()


class MockReplica:
    """Serves inside `async with`.

    By default it answers as a chat model would, with 7 tokens in and `tokens` out. Clear `go` to
    hold answers open (a stream waits after its first token), or give an `answer` of your own: an
    async function from `Received` to an aiohttp response.
    """

    def __init__(self, answer=None, *, model=MODEL, owner="mock", tokens=3, port=0, **server):
        self.answer = answer or self._chat
        self.card = {"id": model, "object": "model", "owned_by": owner}
        self.pages = {"/v1/models": {"object": "list", "data": [self.card]}}
        self.tokens = tokens
        self.port = port
        self.go = asyncio.Event()
        self.go.set()
        self.received = []
        self.open = self.peak = self.abandoned = 0
        self._server_options = server

    @property
    def name(self):
        return f"127.0.0.1:{self.port}"

    @property
    def url(self):
        return f"http://{self.name}"

    async def __aenter__(self):
        self._server = web.Server(
            self._handle, handler_cancellation=True, access_log=None, **self._server_options
        )
        self._listener = await asyncio.get_running_loop().create_server(
            self._server, "127.0.0.1", self.port, backlog=1024
        )
        self.port = self._listener.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        await self.die()

    async def die(self):
        """Refuse connections and reset those that are open. Enter again to come back."""
        self._listener.close()
        for connection in self._server.connections:
            if connection.transport:
                connection.transport.abort()
        await asyncio.sleep(0)

    async def _handle(self, request):
        if request.method != "POST":
            page = self.pages.get(request.path)
            return web.json_response(page, status=404 if page is None else 200)
        received = Received(request, await request.content.read())
        self.received.append(received)
        self.open += 1
        self.peak = max(self.peak, self.open)
        try:
            return await self.answer(received)
        except (asyncio.CancelledError, ConnectionError):
            self.abandoned += 1
            raise asyncio.CancelledError from None
        finally:
            self.open -= 1

    async def _chat(self, received):
        body = received.json
        if not body.get("stream"):
            await self.go.wait()
            message = {"role": "assistant", "content": "word " * self.tokens}
            choice = {"index": 0, "message": message, "finish_reason": "stop"}
            return web.json_response({"choices": [choice], "usage": usage(7, self.tokens)})
        response = await received.stream()
        await response.write(token())
        await self.go.wait()
        for _ in range(self.tokens - 1):
            await response.write(token())
        await response.write(token("", "stop"))
        if (body.get("stream_options") or {}).get("include_usage"):
            await response.write(usage_event(7, self.tokens))
        await response.write(DONE)
        return response
