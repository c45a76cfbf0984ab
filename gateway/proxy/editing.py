"""The two edits to a body: asking for usage, and dropping what steers the engine."""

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


def edit(body: Body, document: Json, route: Route, streamed: bool) -> bool:
    """Edit the body where need be. Return whether it now asks for usage that the caller did not."""
    options = document.get("stream_options")
    options = {} if options is None else options
    asks = (
        streamed
        and route.usage_is_optional
        and isinstance(options, dict)
        and not is_on(options.get("include_usage"))
    )
    if not STEERING_FIELDS.isdisjoint(document) or (asks and "stream_options" in document):
        # Usage on every event takes effect only beside `include_usage`, so it was off.
        options = options | {"include_usage": True} if asks else {}
        options.pop("continuous_usage_stats", None)
        body.rewrite({"stream_options": options} if asks else {}, without=STEERING_FIELDS)
    elif asks:
        body.append(b'"stream_options":{"include_usage":true}')
    return asks
