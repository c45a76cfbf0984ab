"""The routes that are forwarded, and where each keeps its prompt, its limit and its output."""

import re
from dataclasses import dataclass


@dataclass(frozen=True, slots=True, eq=False)
class Route:
    path: str
    limit_fields: tuple[str, ...]
    conversation_fields: tuple[str, ...] = ()  # Parts of one prompt, in the order they are read.
    batch_fields: tuple[str, ...] = ()  # Each holds one prompt or a list of prompts.
    usage_is_optional: bool = False  # A stream reports usage only if asked.
    named_events: bool = False

    # A quote inside a JSON string is escaped, so generated text cannot pass for one of these.
    content: re.Pattern[bytes] = re.compile(rb'"text": ?"[^"]')
    ending: re.Pattern[bytes] = re.compile(
        rb'^data: ?\[DONE\]|"finish_reason": ?["{]|"choices": ?\[\]', re.MULTILINE
    )


# llama.cpp reads all three on every route, and the other engines ignore what is not theirs.
_LIMITS = ("max_tokens", "max_completion_tokens", "n_predict")

CHAT = Route(
    "/v1/chat/completions",
    _LIMITS,
    conversation_fields=("documents", "messages"),
    batch_fields=("input_ids",),
    usage_is_optional=True,
    content=re.compile(rb'"delta": ?\{.*?(?:content|reasoning|arguments|refusal)": ?"[^"]'),
)
COMPLETIONS = Route("/v1/completions", _LIMITS, batch_fields=("prompt",), usage_is_optional=True)
RESPONSES = Route(
    "/v1/responses",
    ("max_output_tokens", *_LIMITS),
    conversation_fields=("instructions", "input"),
    named_events=True,
    content=re.compile(rb'"delta": ?"[^"]'),
    ending=re.compile(rb'"type": ?"response\.(?:completed|incomplete)"|^data: ?\[DONE\]'),
)
MESSAGES = Route(
    "/v1/messages",
    _LIMITS,
    conversation_fields=("system", "messages"),
    named_events=True,
    content=re.compile(rb'"type": ?"content_block_delta"'),
    ending=re.compile(rb'"type": ?"message_stop"|^data: ?\[DONE\]'),
)
EMBEDDINGS = Route(
    "/v1/embeddings", (), conversation_fields=("messages",), batch_fields=("input", "content")
)
GENERATE = Route(
    "/generate",
    ("max_new_tokens",),
    batch_fields=("text", "input_ids"),
    content=re.compile(rb'"meta_info":(?!\{"id":"[^"]*+","finish_reason":\{"type":"abort")'),
)

ROUTES = {
    route.path: route for route in (CHAT, COMPLETIONS, RESPONSES, MESSAGES, EMBEDDINGS, GENERATE)
}
