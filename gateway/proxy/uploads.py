"""Receiving a body, within limits on its size, its principal's memory, and the time taken."""

import asyncio

from gateway.proxy.body import Body, Bytes
from gateway.proxy.call import Call
from gateway.proxy.decoding import Decoder, decoder_for
from gateway.proxy.downstream import MAX_READ_BYTES, READ_AHEAD_BYTES
from gateway.proxy.errors import Fault, Rejected
from gateway.proxy.memory import Holding, no_room
from gateway.settings import Settings

_SMALL_BYTES = 8192  # So small a body stays counted with its call, as it was when buffered.
_FIRST_STEP_BYTES = 128 * 1024  # All the room that a caller can take without sending.
_FRAMED_READ_BYTES = 32 * 1024  # Of a compressed or chunked body, whose bytes may each be dear.


class Uploads:
    def __init__(self, settings: Settings) -> None:
        self._max_body_bytes = settings.max_body_bytes
        self._timeout_s = settings.upload_timeout
        self._loop = asyncio.get_running_loop()

    async def receive(self, call: Call, holding: Holding, body: Body) -> None:
        request, connection = call.request, call.connection
        declared_bytes = request.body_bytes
        self._check_size(declared_bytes or 0)
        encodings = request.headers.getall("content-encoding", None)
        decoder = decoder_for(",".join(encodings).lower()) if encodings else None
        buffered_bytes = connection.buffered_bytes
        call_bytes = holding.call_bytes - buffered_bytes
        is_here = not decoder and declared_bytes is not None and declared_bytes <= buffered_bytes
        if is_here and buffered_bytes <= _SMALL_BYTES:
            body.add(connection.take(buffered_bytes))
            return
        if is_here and holding.try_hold_body(declared_bytes or 0):
            body.add(connection.take(buffered_bytes))
        else:
            await self._receive_in_steps(call, holding, body, decoder)
            holding.try_hold_body(body.size)
        # What was counted as buffered is now in the body, and the decoder is gone.
        if not holding.try_add(call_bytes + connection.buffered_bytes - holding.call_bytes):
            raise no_room()

    async def _receive_in_steps(
        self, call: Call, holding: Holding, body: Body, decoder: Decoder | None
    ) -> None:
        """Room is taken before each step is read or decoded."""
        connection, call_bytes = call.connection, holding.call_bytes
        expects = call.request.headers.get("expect", "").lower() == "100-continue"
        if expects and call.request.is_http_1_1:
            connection.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        final_size = (not decoder and call.request.body_bytes) or self._max_body_bytes
        deadline = self._loop.time() + self._timeout_s
        while not connection.body_is_read or (decoder and not decoder.needs_input):
            step_bytes = min(max(body.size, _FIRST_STEP_BYTES), MAX_READ_BYTES)
            size = min(body.size + step_bytes, final_size)
            # A wait for room leaves the caller time to send.
            await holding.upload(
                size, final_size, min(deadline, self._loop.time() + self._timeout_s / 2)
            )
            if decoder:
                decoder_bytes = _FRAMED_READ_BYTES + decoder.held_bytes(size)
                if not holding.try_add(call_bytes + decoder_bytes - holding.call_bytes):
                    raise no_room()
            try:
                async with asyncio.timeout_at(deadline):
                    await self._step(call, body, decoder, max(size - body.size, READ_AHEAD_BYTES))
            except TimeoutError:
                message = f"The body did not arrive within {self._timeout_s:g} s."
                raise Rejected(Fault.SLOW_UPLOAD, message) from None
        if decoder:
            decoder.finish()

    async def _step(self, call: Call, body: Body, decoder: Decoder | None, most_bytes: int) -> None:
        data: Bytes
        if not decoder:
            if call.request.body_bytes is None:
                most_bytes = min(most_bytes, _FRAMED_READ_BYTES)
                await asyncio.sleep(0)
            data = await call.connection.read(most_bytes)
        elif decoder.needs_input:
            data = decoder.decode(await call.connection.read(_FRAMED_READ_BYTES), most_bytes)
        else:
            await asyncio.sleep(0)  # Let the streams have a turn.
            data = decoder.decode(b"", most_bytes)
        self._check_size(body.size + len(data))
        body.add(data)

    def _check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            raise Rejected(Fault.TOO_LARGE, f"The body is over {self._max_body_bytes} bytes.")
