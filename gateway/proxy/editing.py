"""The two edits to a body: asking for usage, and dropping what steers the engine."""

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
        "vllm_xargs",
    }
)


def drop_steering(body: Body, document: Json) -> None:
    if not STEERING_FIELDS.isdisjoint(document):
        body.rewrite(without=STEERING_FIELDS)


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
        body.rewrite({"stream_options": options})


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
