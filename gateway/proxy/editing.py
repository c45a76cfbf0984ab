"""The edits to a body: asking for usage, and keeping callers from the scheduler and each other."""

from dataclasses import dataclass

from gateway.proxy.body import Body, Json
from gateway.proxy.routes import Route
from gateway.proxy.sizing import is_on

# Each jumps the engine's queue, picks a slot or a peer, hides tokens from our count, or can
# name another caller's request. `cache_salt` stays: it keeps callers' caches apart.
STEERING_FIELDS = frozenset(
    {
        "bootstrap_host",
        "bootstrap_pair_key",
        "bootstrap_port",
        "bootstrap_room",
        "data_parallel_rank",
        "disagg_prefill_dp_rank",
        "ec_transfer_params",
        "id_slot",
        "kv_transfer_params",
        "priority",
        "request_id",
        "rid",
        "routed_dp_rank",
        "session_id",
        "session_params",
        "stream_interval",
    }
)


def drop_steering(body: Body, document: Json) -> None:
    if not STEERING_FIELDS.isdisjoint(document) or _steers(document.get("vllm_xargs")):
        body.rewrite(_drop_steering)


def _steers(fields: object) -> bool:
    return isinstance(fields, dict) and not STEERING_FIELDS.isdisjoint(fields)


def _drop_steering(document: Json) -> None:
    """vLLM reads some of the same names among the arguments of its logits processors."""
    for fields in filter(_steers, (document, document.get("vllm_xargs", {}))):
        for name in STEERING_FIELDS.intersection(fields):
            del fields[name]


def scope_media_names(body: Body, owner: str) -> None:
    """vLLM caches an image under the `uuid` that a caller gives it, for whoever names it next."""

    def scope(value: object) -> None:
        if isinstance(value, dict):
            if isinstance(uuid := value.get("uuid"), str):
                value["uuid"] = f"{owner}\n{uuid}"
            scope(value.get("content") or value.get("output"))
        elif isinstance(value, list):
            for item in value:
                scope(item)

    body.rewrite(lambda document: scope([document.get("messages"), document.get("input")]))


@dataclass(frozen=True, slots=True)
class UsageAsk:
    """The edit that makes a stream report its usage."""

    options: Json | None  # The caller's own `stream_options`, if the body has that field.

    def make(self, body: Body) -> None:
        if self.options is None:
            body.append(b'"stream_options":{"include_usage":true}')
            return
        options = self.options | {"include_usage": True}
        options.pop("continuous_usage_stats", None)  # It did nothing without `include_usage`.
        body.rewrite(lambda document: document.update(stream_options=options))


def usage_ask(document: Json, route: Route) -> UsageAsk | None:
    """Return None where usage comes anyway."""
    if not (document.get("stream") and route.usage_is_optional and is_on(document["stream"])):
        return None
    if "stream_options" not in document:
        return UsageAsk(None)
    options = document["stream_options"] or {}
    if isinstance(options, dict) and not is_on(options.get("include_usage")):
        return UsageAsk(options)
    return None
