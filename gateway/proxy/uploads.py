"""Receiving bodies, within limits on the size of one, the sum of all, and the time taken."""

import asyncio

from aiohttp import HttpVersion11, web

from gateway.proxy.body import Body
from gateway.proxy.errors import Fault, Rejected
from gateway.settings import Settings


class Uploads:
    def __init__(self, settings: Settings) -> None:
        self._max_body_bytes = settings.max_body_bytes
        self._free_bytes = max(settings.max_upload_bytes, settings.max_body_bytes)
        self._timeout_s = settings.upload_timeout

    async def receive(self, request: web.BaseRequest) -> Body:
        body = Body()
        try:
            self._add(body, request.content.read_nowait())
            if not request.content.at_eof():
                async with asyncio.timeout(self._timeout_s):
                    await self._receive_rest(request, body)
        except TimeoutError:
            message = f"The body did not arrive within {self._timeout_s:g} s."
            raise Rejected(Fault.SLOW_UPLOAD, message) from None
        except web.RequestPayloadError:
            message = "The body does not match its Content-Encoding or Transfer-Encoding."
            raise Rejected(Fault.MALFORMED, message) from None
        finally:
            self._free_bytes += body.size
        return body

    async def _receive_rest(self, request: web.BaseRequest, body: Body) -> None:
        self._check_size(request.content_length or 0)
        expects = request.headers.get("Expect", "").lower() == "100-continue"
        if expects and request.version == HttpVersion11 and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while data := await request.content.readany():
            self._add(body, data)
            if not request.content.at_eof():
                await asyncio.sleep(0)  # A compressed body would never have to wait.

    def _add(self, body: Body, data: bytes) -> None:
        self._check_size(body.size + len(data))
        if len(data) > self._free_bytes:
            raise Rejected(Fault.UPLOADS_FULL, "Too many large bodies are arriving at once.", 1.0)
        self._free_bytes -= len(data)
        body.add(data)

    def _check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            raise Rejected(Fault.TOO_LARGE, f"The body is over {self._max_body_bytes} bytes.")
