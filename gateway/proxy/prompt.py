"""What a request's prompts are made of: text, token ids and media."""

import json
import re
from array import array
from typing import Any
from zlib import crc32

import orjson

from gateway.proxy.body import Body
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
# In a part of one of those types, these hold the medium or say how to read it.
_MEDIA_FIELDS = _MEDIA_TYPES | {
    *("data", "detail", "file_data", "file_id", "file_url", "filename", "source", "url", "uuid")
}
_SEALS = frozenset({"encrypted_content", "signature"})
_LABELS = frozenset(
    {"call_id", "id", "media_type", "status", "tool_call_id", "tool_use_id", "type", "uuid"}
)
_LONGEST_LABEL = 64  # A template may print a label, so a longer one is text.
_JSON_FIELDS = frozenset({"arguments", "tools"})
_ROLES = {role: role[0].encode() for role in ("assistant", "developer", "system", "tool", "user")}

# Claude Code opens its system prompt with a line that changes on every request. vLLM drops it.
_BILLING_LINE = re.compile(rb"x-anthropic-billing-header[^\n]{0,256}(?:\n|\Z)")

# In the fingerprint a medium takes about as many bytes as text of as many tokens would.
_MEDIUM_BYTES = 2048
_MOST_FULL_SIZE_MEDIA = 1024


class Prompt:
    __slots__ = (
        "_body",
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

    def __init__(self, body: Body) -> None:
        self._body = body
        self.count = 1
        self.texts: list[bytes] = []
        self.folded_bytes = 0  # Text that is not in `texts`: a `Body`'s folds, a query's repeats.
        self.is_plain = True  # Nothing but strings, and messages that hold one.
        self.token_ids = 0
        self.longest_ids = 0
        self.messages = 0
        self.media_items = 0
        self.names_media = False
        self.parts: list[bytes] = []  # Everything in the order read, for the fingerprint.
        self.first: int | None = None  # How many of the parts are the first prompt's.

    def set_count(self, prompts: int) -> None:
        if prompts > MAX_PROMPTS:
            raise Rejected(Fault.MALFORMED, f"A request may hold up to {MAX_PROMPTS} prompts.")
        self.count = max(self.count, prompts)

    def add_conversation(self, value: Any) -> None:
        if not isinstance(value, list):
            self.messages += 1
            self.add_content(value)
            return
        self.messages += len(value)
        for message in value:
            if type(message) is dict and len(message) == 2 and "content" in message:
                role = message.get("role")
                if type(role) is str and role in _ROLES:
                    self.parts.append(_ROLES[role])
                    message = message["content"]
            self.add_content(message)

    def add_batch(self, value: Any) -> None:
        """Add one prompt, as text or token ids, or a list of such prompts."""
        single = not isinstance(value, list) or not value or isinstance(value[0], int)
        prompts = [value] if single else value
        self.set_count(len(prompts))
        for prompt in prompts:
            if isinstance(prompt, list):
                self._add_ids(prompt)
            else:
                self.add_content(prompt)
            if self.first is None:
                self.first = len(self.parts)

    def add_query(self, query: Any) -> None:
        """Add what is read with every prompt so far, or a list of one query for each."""
        own = Prompt(self._body)
        own.add_batch(query)
        times = 1 if own.count == self.count else self.count
        self.texts += own.texts
        hidden_bytes = sum(map(self._body.hidden_bytes, own.texts))
        self.folded_bytes += (times - 1) * (sum(map(len, own.texts)) + hidden_bytes)
        self.token_ids += times * own.token_ids
        self.media_items += times * own.media_items
        self.names_media |= own.names_media

    def add_vectors(self, rows: list[Any]) -> None:
        """Add SGLang's embedded tokens: a vector for each, or a list of such prompts."""
        first = rows[0] if rows else None
        is_batch = isinstance(first, list) and bool(first) and isinstance(first[0], list)
        prompts = rows if is_batch else [rows]
        self.set_count(len(prompts))
        self.token_ids += sum(len(prompt) for prompt in prompts if isinstance(prompt, list))

    def add_content(self, value: Any, depth: int = 0) -> None:
        if isinstance(value, str):
            text = value.encode("utf-8", "replace")
            self.texts.append(text)
            if text.startswith(b"x-") and (billing := _BILLING_LINE.match(text)):
                text = text[billing.end() :]
            self.parts.append(text)
            return
        if depth > MAX_DEPTH:
            raise Rejected(Fault.MALFORMED, f"The prompt is nested over {MAX_DEPTH} deep.")
        self.is_plain = False
        if isinstance(value, dict):
            self._add_object(value, depth)
        elif isinstance(value, list):
            for item in value:
                self.add_content(item, depth + 1)

    def add_json(self, value: Any) -> None:
        """Add what a chat template writes out as JSON, such as the schemas of tools."""
        self.is_plain = False
        self.texts.append(text := _dumps(value))
        self.parts.append(text)

    def add_tools(self, tools: Any) -> None:
        """A client moves its `cache_control` marks from turn to turn, and no engine prints one."""
        for tool in tools if isinstance(tools, list) else ():
            if type(tool) is dict:
                tool.pop("cache_control", None)
        self.add_json(tools)

    def add_media(self, value: Any) -> None:
        if value is not None:
            self.media_items += len(value) if isinstance(value, list) else 1
            repeats = _MEDIUM_BYTES // 4 if self.media_items <= _MOST_FULL_SIZE_MEDIA else 1
            self.parts.append(self.checksum(value).to_bytes(4) * repeats)

    def checksum(self, value: Any) -> int:
        """Return a hash of all of a value, wherever its body happened to be folded."""
        checksum = 0
        for piece in self._body.unfolded(_dumps(value)):
            checksum = crc32(piece, checksum)
        return checksum

    def start(self) -> bytes:
        """Return the first prompt as it is fingerprinted, and keep no more than the texts."""
        start, self.parts = b"".join(self.parts[: self.first]), []
        return b"".join(self._body.unfolded(start)) if self.folded_bytes else start

    def _add_object(self, members: dict[str, Any], depth: int) -> None:
        """A `type` excuses only the members that it explains, since engines read the others."""
        kind = members.get("type")
        self.names_media |= "uuid" in members
        if isinstance(kind, str) and kind in _MEDIA_TYPES:
            self.add_media({n: m for n, m in members.items() if n in _MEDIA_FIELDS} or None)
            members = {n: m for n, m in members.items() if n not in _MEDIA_FIELDS}
        role: Any = members.get("role")
        if has_role := type(role) is str and role in _ROLES:
            self.parts.append(_ROLES[role])
        for name in sorted(members):  # Their order means nothing to an engine.
            member = members[name]
            if type(member) is str:
                if name in _SEALS or (name in _LABELS and len(member) <= _LONGEST_LABEL):
                    continue
                if has_role and name == "role":
                    continue
            elif member is None or name == "cache_control":
                continue
            elif name in _JSON_FIELDS or (name == "input" and kind == "tool_use"):
                self.add_json(member)
                continue
            if (name in _MEDIA_TYPES and kind is None) or name == "multimodal_data":
                self.add_media(member)
            else:
                self.add_content(member, depth + 1)

    def _add_ids(self, ids: list[Any]) -> None:
        try:
            self.parts.append(array("i", ids).tobytes())
        except (TypeError, OverflowError):
            self.add_content(ids)  # llama.cpp takes text among the ids.
        self.token_ids += len(ids)
        self.longest_ids = max(self.longest_ids, len(ids))


def _dumps(value: Any) -> bytes:
    try:
        return orjson.dumps(value, option=orjson.OPT_SORT_KEYS)
    except orjson.JSONEncodeError:  # It takes less than the engines do: see `Body.parse`.
        return json.dumps(value, sort_keys=True).encode()
