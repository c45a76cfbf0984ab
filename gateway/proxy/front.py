"""The callers' port: every valid request gets one answer and one line in the log."""

import asyncio
import logging
import secrets
from collections.abc import Coroutine
from itertools import count

import orjson

from gateway.admin.recorder import Recorder
from gateway.gate import Gate
from gateway.principals import Principals
from gateway.proxy.call import Call
from gateway.proxy.downstream import Downstream
from gateway.proxy.errors import Fault, Rejected
from gateway.proxy.forwarder import Forwarder
from gateway.proxy.headers import rate_limits
from gateway.proxy.intake import Intake
from gateway.proxy.request import HttpRequest
from gateway.proxy.request_log import RequestLog
from gateway.proxy.routes import ROUTES
from gateway.proxy.stored import StoredResponses
from gateway.replicas.watcher import Watcher
from gateway.settings import Settings
from gateway.tracing import tracer_from
from policies.refusal import Reason, Refused

_CALLER_LEFT = 499  # As nginx logs it.
_MODELS = "/v1/models"
_NO_SUCH_MODEL = f"No such model is served to you: see {_MODELS}."
_NO_SUCH_ROUTE = f"The routes are GET {_MODELS}, and POST {', '.join(ROUTES)}."
_OUR_MISTAKE = b'{"error":{"message":"The gateway failed: see its log.","type":"api_error"}}'

log = logging.getLogger(__name__)


class Front:
    def __init__(
        self,
        settings: Settings,
        gate: Gate,
        watcher: Watcher,
        recorder: Recorder,
        principals: Principals | None,
        log: RequestLog | None,
    ) -> None:
        stored = StoredResponses(gate)
        self.forwarder = Forwarder(settings, gate, watcher, recorder, stored)
        self.head_timeout_s = settings.upload_timeout
        self._intake = Intake(settings, principals, stored)
        self._gate = gate
        self._watcher = watcher
        self._recorder = recorder
        self._log = log
        self._tracer = tracer_from(settings)
        self._stall_timeout_s = settings.stall_timeout
        self._loop = asyncio.get_running_loop()
        self._ids = map((secrets.token_hex(6) + "{:08x}").format, count())
        self._open_calls: set[Call] = set()
        self._emptied: asyncio.Event | None = None

    async def emptied(self) -> None:
        """Wait until no request is open. From now on, each answer closes its connection."""
        self._emptied = asyncio.Event()
        for call in self._open_calls:
            call.keep_alive = False
        if self._open_calls:
            await self._emptied.wait()

    def handle(self, connection: Downstream, request: HttpRequest) -> Coroutine[None, None, bool]:
        call = Call(connection, request, next(self._ids), self._loop.time())
        self._intake.open(call)  # At once: until then, keyless connections could push it out.
        return self._answer(call)

    async def _answer(self, call: Call) -> bool:
        request, transport = call.request, call.connection.transport
        if self._emptied:
            call.keep_alive = False
        if self._tracer and call.route:
            call.trace = self._tracer.start(request.headers, call.route.path)
        self._open_calls.add(call)
        try:
            try:
                if request.fault:
                    raise Rejected(Fault.MALFORMED, request.fault)
                if call.route and request.method == "POST":
                    await self.forwarder.forward(call, await self._intake.prepare(call, call.route))
                else:
                    self._list_models(call)
            except (Rejected, Refused) as refusal:
                self._refuse(call, refusal)
            except RecursionError:
                self._refuse(call, Rejected(Fault.MALFORMED, "The body is nested too deeply."))
            except Exception:
                log.exception("Request %s failed inside the gateway", call.id)
                call.keep_alive = False
                if not call.status:
                    call.answer(500, _OUR_MISTAKE)
            if transport.get_write_buffer_size():
                await self._flush(call, transport)
        finally:
            if call.holding:
                call.holding.release()
                call.holding = None
            self._open_calls.remove(call)
            if self._emptied and not self._open_calls:
                self._emptied.set()
            if self._log and not request.fault:
                self._log.add(call, self._loop.time())
            if call.trace:
                call.trace.end(call.ticket, call.replica, call.status or _CALLER_LEFT)
        return call.keep_alive

    def _list_models(self, call: Call) -> None:
        path = call.request.path
        if call.request.method not in ("GET", "HEAD") or not f"{path}/".startswith(f"{_MODELS}/"):
            raise Rejected(Fault.UNKNOWN_ROUTE, _NO_SUCH_ROUTE)
        principal, _ = self._intake.accepted(call)
        allowed = principal.models
        models = [
            each for each in self._watcher.models() if allowed is None or each["id"] in allowed
        ]
        if not (name := path[len(_MODELS) + 1 :]):
            call.answer(200, orjson.dumps({"object": "list", "data": models}))
        elif named := [each for each in models if each["id"] == name]:
            call.answer(200, orjson.dumps(named[0]))
        else:
            raise Refused(Reason.UNKNOWN_MODEL, _NO_SUCH_MODEL)

    def _refuse(self, call: Call, refusal: Rejected | Refused) -> None:
        refusal.__traceback__ = None  # Its ticket refers to it, and the cycle would keep the body.
        self._recorder.rejected(refusal.reason, call.ticket or call.principal)
        if call.principal:
            call.headers = rate_limits(call.principal, self._gate.ledger, self._loop.time())
        call.refuse(refusal.reason, str(refusal), refusal.retry_after_s)

    async def _flush(self, call: Call, transport: asyncio.Transport) -> None:
        """The slot is free by now, but a caller who never reads must not keep the memory."""
        transport.set_write_buffer_limits(high=0)
        try:
            async with asyncio.timeout(self._stall_timeout_s):
                await call.drained()
        except TimeoutError:
            call.abort()
        if not transport.is_closing():
            transport.set_write_buffer_limits()
