"""What a request's prompts are made of: text, token ids and media."""

import json
from array import array
from typing import Any

import orjson

from gateway.proxy.errors import Fault, Rejected

MAX_DEPTH = 64
MAX_PROMPTS = 16384

_MEDIA_TYPES = frozenset(
    {
        "audio",
        "audio_embeds",
        "audio_url",
        "file",
        "image",
        "image_embeds",
        "image_pil",
        "image_url",
        "input_audio",
        "input_file",
        "input_image",
        "input_video",
        "prompt_embeds",
        "video",
        "video_embeds",
        "video_url",
        "base64",  # The source of one of Anthropic's documents.
    }
)
_UNREAD_FIELDS = frozenset(
    {
        "cache_control",
        "call_id",
        "encrypted_content",
        "id",
        "media_type",
        "role",
        "signature",
        "status",
        "tool_call_id",
        "tool_use_id",
        "type",
        "uuid",
    }
)
_MEDIA_SAMPLE = 2048


class Prompt:
    __slots__ = (
        "count",
        "first",
        "folded_bytes",
        "is_plain",
        "longest_ids",
        "media_items",
        "messages",
        "names_media",
        "parts",
        "texts",
        "token_ids",
    )

    def __init__(self) -> None:
        self.count = 1
        self.texts: list[bytes] = []
        self.folded_bytes = 0  # Of the texts, and not in them: see `Body`.
        self.is_plain = True  # Nothing but strings, and messages that hold one.
        self.token_ids = 0
        self.longest_ids = 0
        self.messages = 0
        self.media_items = 0
        self.names_media = False
        self.parts: list[bytes] = []  # Everything in the order read, for the fingerprint.
        self.first: int | None = None  # How many of the parts are the first prompt's.

    def add_conversation(self, value: Any) -> None:
        if not isinstance(value, list):
            self.messages += 1
            self.add_content(value)
            return
        self.messages += len(value)
        for message in value:
            plain = type(message) is dict and len(message) == 2 and "role" in message
            self.add_content(message.get("content", message) if plain else message)

    def add_batch(self, value: Any) -> None:
        """Add one prompt, as text or token ids, or a list of such prompts."""
        single = not isinstance(value, list) or not value or isinstance(value[0], int)
        prompts = [value] if single else value
        if len(prompts) > MAX_PROMPTS:
            raise Rejected(Fault.MALFORMED, f"A request may hold up to {MAX_PROMPTS} prompts.")
        self.count = max(self.count, len(prompts))
        for prompt in prompts:
            if isinstance(prompt, list):
                self._add_ids(prompt)
            else:
                self.add_content(prompt)
            if self.first is None:
                self.first = len(self.parts)

    def add_content(self, value: Any, depth: int = 0) -> None:
        if isinstance(value, str):
            text = value.encode("utf-8", "replace")
            self.texts.append(text)
            self.parts.append(text)
            return
        if depth > MAX_DEPTH:
            raise Rejected(Fault.MALFORMED, f"The prompt is nested over {MAX_DEPTH} deep.")
        self.is_plain = False
        if isinstance(value, dict):
            kind = value.get("type")
            self.names_media |= "uuid" in value
            if isinstance(kind, str) and kind in _MEDIA_TYPES:
                self.add_media(value)
            elif kind == "tool_use":
                self.add_json(value.get("input"))
            else:
                for name, member in value.items():
                    if name in _UNREAD_FIELDS:
                        continue
                    if (name in _MEDIA_TYPES and kind is None) or name == "multimodal_data":
                        self.add_media(member)
                    else:
                        self.add_content(member, depth + 1)
        elif isinstance(value, list):
            for item in value:
                self.add_content(item, depth + 1)

    def add_json(self, value: Any) -> None:
        """Add what a chat template writes out as JSON, such as the schemas of tools."""
        self.is_plain = False
        self.texts.append(text := _dumps(value))
        self.parts.append(text)

    def add_media(self, value: Any) -> None:
        if value is not None:
            self.media_items += len(value) if isinstance(value, list) else 1
            self.parts.append(_dumps(value)[:_MEDIA_SAMPLE])

    def _add_ids(self, ids: list[Any]) -> None:
        try:
            self.parts.append(array("i", ids).tobytes())
        except (TypeError, OverflowError):
            self.add_content(ids)  # llama.cpp takes text among the ids.
        self.token_ids += len(ids)
        self.longest_ids = max(self.longest_ids, len(ids))


def _dumps(value: Any) -> bytes:
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:  # It takes less than the engines do: see `Body.parse`.
        return json.dumps(value).encode()
