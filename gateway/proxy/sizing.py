"""From a request's document to the `Demand` that admission weighs."""

from typing import Any

from gateway.proxy.body import Body, Json, folded_bytes
from gateway.proxy.errors import Fault, Rejected
from gateway.proxy.prompt import Prompt
from gateway.proxy.routes import EMBEDDINGS, GENERATE, Route
from policies.prefix import fingerprint
from policies.ticket import Demand

MAX_CHOICES = 1024

_GENERATE_DEFAULT_TOKENS = 128
_CHOICE_FIELDS = ("n", "best_of", "n_cmpl")
_SAMPLING_FIELDS = frozenset(("ignore_eos", "min_tokens", *_CHOICE_FIELDS))
_SALT_FIELDS = ("cache_salt", "extra_key", "lora_path")  # Each gives a prefix cache of its own.
_SCHEMA_FIELDS = ("tools", "functions")
_MEDIA_FIELDS = ("image_data", "audio_data", "video_data")
_HIDING_FIELDS = (
    "chat_template",
    "input_embeds",
    "previous_input_messages",
    "previous_response_id",
    "prompt_embeds",
    "truncate_prompt_tokens",
)
_RARE_FIELDS = frozenset(
    (*_SALT_FIELDS, *_SCHEMA_FIELDS, *_MEDIA_FIELDS, *_HIDING_FIELDS, "truncation")
)


def is_on(value: Any) -> bool:
    """Read a switch as pydantic does, and so the engines."""
    if isinstance(value, str):
        return value.lower() in ("1", "on", "t", "true", "y", "yes")
    return bool(value == 1)


def measure(route: Route, document: Json, body: Body) -> tuple[Demand, Prompt]:
    model = document.get("model")
    if model is not None and not isinstance(model, str):
        raise Rejected(Fault.MALFORMED, "`model` must be a string.")
    # Only `true` makes every engine stream, and what may not stream must hold its slot as such.
    streamed = document.get("stream") is True and route is not EMBEDDINGS
    demand = Demand(model, 0, streamed, body_bytes=body.size)
    if route is GENERATE:
        _read_batch_limits(demand, document.get("sampling_params"))
    elif route is not EMBEDDINGS:
        _read_limits(demand, document, route.limit_fields)

    prompt = Prompt()
    if not _RARE_FIELDS.isdisjoint(document):
        _read_rare_fields(demand, prompt, document)
    for name in route.conversation_fields:
        if value := document.get(name):
            prompt.add_conversation(value)
    for name in route.batch_fields:
        if value := document.get(name):
            prompt.add_batch(value)

    demand.prompts = prompt.count
    demand.messages = prompt.messages
    demand.media_items = prompt.media_items
    demand.counted_tokens = prompt.token_ids
    demand.exact_longest_prompt = 0 if demand.hidden_context else prompt.longest_ids
    demand.text_bytes = sum(map(len, prompt.texts))
    if body.is_folded:
        prompt.folded_bytes = sum(map(folded_bytes, prompt.texts))
        demand.text_bytes += prompt.folded_bytes
    start = b"".join(prompt.parts[: prompt.first])
    demand.prefix, demand.prefix_bytes = fingerprint(start), len(start)
    return demand, prompt


def _read_rare_fields(demand: Demand, prompt: Prompt, document: Json) -> None:
    prompt.parts += [ascii(document[name]).encode() for name in _SALT_FIELDS if document.get(name)]
    for name in _SCHEMA_FIELDS:
        if schemas := document.get(name):
            prompt.add_json(schemas)
    for name in _MEDIA_FIELDS:
        prompt.add_media(document.get(name))
    demand.hidden_context = document.get("truncation") == "auto" or any(
        document.get(name) for name in _HIDING_FIELDS
    )


def _read_limits(demand: Demand, fields: Json, limit_fields: tuple[str, ...]) -> None:
    """Engines differ on which limit wins, so the largest counts. Below zero is no limit."""
    limits = [_whole(fields, name) for name in limit_fields if fields.get(name) is not None]
    demand.max_new_tokens = limit = max(1, *limits) if limits and min(limits) >= 0 else None
    if _SAMPLING_FIELDS.isdisjoint(fields):
        return
    demand.forced = is_on(fields.get("ignore_eos"))
    if limit and fields.get("min_tokens") is not None:
        demand.forced |= _whole(fields, "min_tokens") >= limit
    for name in _CHOICE_FIELDS:
        if fields.get(name) is not None:
            demand.choices = max(demand.choices, _whole(fields, name))
    if demand.choices > MAX_CHOICES:
        raise Rejected(Fault.MALFORMED, f"A request may ask for up to {MAX_CHOICES} choices.")


def _read_batch_limits(demand: Demand, parameters: Any) -> None:
    """SGLang takes one set of parameters, or a set for each prompt."""
    limits = []
    for fields in (parameters if isinstance(parameters, list) else [parameters]) or [None]:
        if not isinstance(fields, dict | None):
            raise Rejected(Fault.MALFORMED, "`sampling_params` must hold objects.")
        fields = {"max_new_tokens": _GENERATE_DEFAULT_TOKENS} | (fields or {})
        _read_limits(demand, fields, GENERATE.limit_fields)
        limits.append(demand.max_new_tokens or 0)
    demand.max_new_tokens = max(limits) if all(limits) else None


def _whole(fields: Json, name: str) -> int:
    """The engines also take 100.0 and "100"."""
    value = fields[name]
    try:
        return value if type(value) is int else int(float(value))
    except (TypeError, ValueError, OverflowError):
        raise Rejected(Fault.MALFORMED, f"`{name}` must be a whole number.") from None
