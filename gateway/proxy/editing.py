"""The edits to a body: asking for usage, and keeping callers from the scheduler and each other."""

from collections.abc import Callable

from gateway.proxy.body import Body, Json
from gateway.proxy.routes import Route
from gateway.proxy.sizing import is_on

# Each jumps the engine's queue, picks a slot or a peer, hides work from our count or the engine's,
# or can name another caller's request. `cache_salt` stays: it keeps callers' caches apart.
STEERING_FIELDS = frozenset(
    {
        "bootstrap_host",
        "bootstrap_pair_key",
        "bootstrap_port",
        "bootstrap_room",
        "data_parallel_rank",
        "decode_tp_size",
        "disagg_prefill_dp_rank",
        "ec_transfer_params",
        "encoder_urls",
        "http_worker_ipc",
        "id_slot",
        "kv_hints",
        "kv_transfer_params",
        "log_metrics",
        "lora_id",
        "priority",
        "request_id",
        "rid",
        "routed_dp_rank",
        "routing_key",
        "session_id",
        "session_params",
        "stream_interval",
    }
)
_MAY_STEER = STEERING_FIELDS | {"sampling_params", "vllm_xargs"}

UsageAsk = Callable[[Body], None]
"""The edit that makes a stream report its usage."""


def drop_steering(body: Body, document: Json) -> None:
    if _MAY_STEER.isdisjoint(document):
        return
    if isinstance(sampling := document.get("sampling_params"), list):
        body.spend(len(sampling))
    if _steering(document):
        body.rewrite(_drop_steering)


def _steering(document: Json) -> list[Json]:
    """Return the objects that steer. vLLM and SGLang each read some of the names one level down."""
    sampling = document.get("sampling_params")
    places = [document, document.get("vllm_xargs")]
    places += sampling if isinstance(sampling, list) else [sampling]
    return [each for each in places if type(each) is dict and not STEERING_FIELDS.isdisjoint(each)]


def _drop_steering(document: Json) -> None:
    for fields in _steering(document):
        for name in STEERING_FIELDS.intersection(fields):
            del fields[name]


def set_rank(body: Body, rank_header: str) -> None:
    """SGLang's own route reads a data-parallel rank from the body alone."""
    rank = int(rank_header.partition(":")[2]) if rank_header else None
    body.rewrite(lambda document: document.update(routed_dp_rank=rank))


def scope_media_names(body: Body, route: Route, owner: str) -> None:
    """vLLM caches an image under the `uuid` that a caller gives it, for whoever names it next."""

    def scope(value: object) -> None:
        if isinstance(value, dict):
            if isinstance(uuid := value.get("uuid"), str):
                value["uuid"] = f"{owner}\n{uuid}"
            scope(value.get("content") or value.get("output"))
        elif isinstance(value, list):
            for item in value:
                scope(item)

    body.rewrite(lambda document: scope([*map(document.get, route.prompt_fields)]))


def add_usage_option(body: Body) -> None:
    body.append(b'"stream_options":{"include_usage":true}')


def set_usage_option(body: Body) -> None:
    """Change the `stream_options` that the caller gave."""
    body.rewrite(_include_usage)


def _include_usage(document: Json) -> None:
    options = (document["stream_options"] or {}) | {"include_usage": True}
    options.pop("continuous_usage_stats", None)  # It did nothing without `include_usage`.
    document["stream_options"] = options


def usage_ask(document: Json, route: Route) -> UsageAsk | None:
    """Return None where usage comes anyway."""
    if not (document.get("stream") and route.usage_is_optional and is_on(document["stream"])):
        return None
    if "stream_options" not in document:
        return add_usage_option
    options = document["stream_options"] or {}
    if isinstance(options, dict) and not is_on(options.get("include_usage")):
        return set_usage_option
    return None
