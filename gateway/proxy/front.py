"""The callers' port: each request is identified, read and sized here, then forwarded."""

import asyncio
import secrets
from itertools import count

import orjson
from aiohttp import web

from gateway.admin.recorder import Recorder
from gateway.gate import Gate
from gateway.principals import Principals, Unidentified
from gateway.proxy import headers
from gateway.proxy.call import Call
from gateway.proxy.editing import drop_steering, scope_media_names, usage_ask
from gateway.proxy.errors import Fault, Rejected
from gateway.proxy.forwarder import Forwarder
from gateway.proxy.outbound import Outbound
from gateway.proxy.request_log import RequestLog
from gateway.proxy.routes import RESPONSES, ROUTES, Route
from gateway.proxy.sizing import is_on, measure
from gateway.proxy.stored import StoredResponses
from gateway.proxy.tokenizer import Tokenizers
from gateway.proxy.uploads import Uploads
from gateway.replicas.watcher import Watcher
from gateway.settings import Settings
from gateway.tracing import tracer_from
from policies.fleet import NO_REPLICA_RETRY_S
from policies.principal import ANONYMOUS, Principal, ServiceClass
from policies.refusal import Reason, Refused
from policies.ticket import Ticket

_CALLER_LEFT = 499  # As nginx logs it.
_NOTHING: frozenset[bytes] = frozenset()
_MODELS = "/v1/models"
_NO_SUCH_MODEL = f"No such model is served to you: see {_MODELS}."
_NO_SUCH_ROUTE = f"The routes are GET {_MODELS}, and POST {', '.join(ROUTES)}."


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
        self._stored = StoredResponses(gate.ledger)
        self.forwarder = Forwarder(settings, gate, watcher, recorder, self._stored)
        self._gate = gate
        self._watcher = watcher
        self._recorder = recorder
        self._principals = principals
        self._log = log
        self._uploads = Uploads(settings)
        self._tokenizers = Tokenizers(settings.tokenizer) if settings.tokenizer else None
        self._tracer = tracer_from(settings)
        self._stall_timeout_s = settings.stall_timeout
        self._loop = asyncio.get_running_loop()
        self._ids = map((secrets.token_hex(6) + "{:08x}").format, count())
        self._open_calls = 0
        self._emptied: asyncio.Event | None = None

    async def emptied(self) -> None:
        """Wait until no request is open. From now on, each answer closes its connection."""
        self._emptied = asyncio.Event()
        if self._open_calls:
            await self._emptied.wait()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if (transport := request.transport) is None:
            raise ConnectionResetError
        call = Call(request, transport, next(self._ids), self._loop.time())
        if self._emptied:
            call.keep_alive = False
        if self._tracer and call.route:
            call.trace = self._tracer.start(request.headers, call.route.path)
        self._open_calls += 1
        try:
            try:
                if call.route and request.method == "POST":
                    await self.forwarder.forward(call, await self._prepare(call, call.route))
                else:
                    self._list_models(call)
            except (Rejected, Refused) as refusal:
                self._refuse(call, refusal)
            if transport.get_write_buffer_size():
                await self._flush(call, transport)
        finally:
            self._open_calls -= 1
            if self._emptied and not self._open_calls:
                self._emptied.set()
            if self._log:
                self._log.add(call, self._loop.time())
            if call.trace:
                call.trace.end(call.ticket, call.replica, call.status or _CALLER_LEFT)
        return call.response

    async def _prepare(self, call: Call, route: Route) -> Outbound:
        request = call.request
        principal = self._identify(call)
        service_class = _class_of(request, principal)
        body = await self._uploads.receive(request)
        document = body.parse()
        if body.is_large:
            await asyncio.sleep(0)  # Let the streams have a turn.
        demand, prompt = measure(route, document, body)
        if self._tokenizers:
            await self._tokenizers.count(demand, prompt)
        ticket = Ticket(call.id, principal, demand, service_class)
        if route is RESPONSES:
            if is_on(document.get("background")):
                message = "`background` is not served: its work would outlive its slot."
                raise Rejected(Fault.UNSUPPORTED, message)
            ticket.only_replica = await self._stored.home_of_previous(document, principal)
            self._check_serving(ticket.only_replica)
        if principal.models is not None:
            _check_adapters(document.get("lora_path"), principal.models)
        if prompt.names_media and self._principals:
            scope_media_names(body, principal.name)
        drop_steering(body, document)
        _, mark, query = request.raw_path.partition("?")
        call.ticket = ticket
        return Outbound(
            route,
            ticket,
            route.path + mark + query,
            self._headers_for_replica(call),
            body,
            self._principals is not None,
            usage_ask(document, route),
        )

    def _check_serving(self, name: str | None) -> None:
        replica = self._gate.fleet.replicas.get(name or "")
        if name and not (replica and replica.serving):
            message = "The replica that keeps that response is not serving."
            raise Refused(Reason.NO_REPLICA, message, NO_REPLICA_RETRY_S)

    def _identify(self, call: Call) -> Principal:
        try:
            principals = self._principals
            call.principal = principals.identify(call.request.headers) if principals else ANONYMOUS
        except Unidentified as error:
            raise Rejected(Fault.UNKNOWN_KEY, str(error)) from None
        return call.principal

    def _headers_for_replica(self, call: Call) -> bytes:
        withheld, added = _NOTHING, b""
        if self._principals:
            identity = self._principals.trusted_header
            withheld = (
                headers.CREDENTIALS | {identity.encode()} if identity else headers.CREDENTIALS
            )
        if call.trace:
            withheld |= {b"traceparent"}
            added = b"traceparent: %b\r\n" % call.trace.traceparent.encode()
        return headers.to_replica(call.request.raw_headers, withheld) + added

    def _list_models(self, call: Call) -> None:
        path = call.request.path
        if call.request.method not in ("GET", "HEAD") or not f"{path}/".startswith(f"{_MODELS}/"):
            raise Rejected(Fault.UNKNOWN_ROUTE, _NO_SUCH_ROUTE)
        allowed = self._identify(call).models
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
            call.headers = headers.rate_limits(call.principal, self._gate.ledger, self._loop.time())
        call.refuse(refusal.reason, str(refusal), refusal.retry_after_s)

    async def _flush(self, call: Call, transport: asyncio.Transport) -> None:
        """The slot is free by now, but a caller who never reads must not keep the memory."""
        transport.set_write_buffer_limits(high=0)
        try:
            async with asyncio.timeout(self._stall_timeout_s):
                await call.request.writer.drain()
        except TimeoutError:
            call.abort()
        else:
            transport.set_write_buffer_limits()


def _check_adapters(paths: object, allowed: frozenset[str]) -> None:
    """SGLang picks an adapter by `lora_path`, whatever `model` says."""
    for path in paths if isinstance(paths, list) else [paths]:
        if path and str(path) not in allowed:
            raise Refused(Reason.UNKNOWN_MODEL, _NO_SUCH_MODEL)


def _class_of(request: web.BaseRequest, principal: Principal) -> ServiceClass:
    """A caller may lower its class, and never raise it."""
    asked = request.headers.get("x-kneegate-class", "").lower()
    if asked == "batch":
        return ServiceClass.BATCH
    if asked and asked != "interactive":
        raise Rejected(Fault.MALFORMED, "x-kneegate-class must be `interactive` or `batch`.")
    return principal.service_class
