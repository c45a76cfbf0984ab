"""A request's body: parsed once, and sent on with as few edits as can be.

Images and sound make a body large but say nothing that admission needs. As they arrive, their
base64 is folded out of the JSON text, so that parsing never holds up the other streams.
"""

import json
import re
import secrets
import string
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import orjson

from gateway.proxy.errors import Fault, Rejected

Json = dict[str, Any]

# A JSON value takes far more memory than its text. Each follows a comma or an opening bracket.
MAX_PUNCTUATION = 2_000_000
MAX_STRINGS = 250_000

_BASE64 = (string.ascii_letters + string.digits + "+/-_").encode()
_LARGE_BYTES = 256 * 1024
_PIECE_BYTES = 8192
_GLANCE_BYTES = 256
_SLICE_BYTES = 128 * 1024
_KEPT_BYTES = 8  # A piece may begin inside an escape such as \u00e9.
_MARK = b"fold" + secrets.token_hex(8).encode()
_STUB = _MARK + b"%08x"  # With the number of the fold.
_STUB_BYTES = len(_STUB % 0)
_MODEL = re.compile(rb'"model": ?"[^"\\]*"')


class Body:
    __slots__ = ("_folds", "_on_forget", "_punctuation", "_quotes", "_text", "is_forgotten", "size")

    content_type = b"application/json"

    def __init__(self, on_forget: Callable[[], None] | None = None) -> None:
        self.size = 0  # Unfolded.
        self.is_forgotten = False
        self._text = bytearray()
        self._folds: list[bytes] = []
        self._punctuation = self._quotes = 0
        self._on_forget = on_forget

    @property
    def is_folded(self) -> bool:
        return bool(self._folds)

    @property
    def is_large(self) -> bool:
        return self.size > _LARGE_BYTES

    def add(self, data: bytes) -> None:
        self.size += len(data)
        if self.size <= _LARGE_BYTES:
            self._text += data
            return
        if len(data) >= _PIECE_BYTES and _is_base64(data[:_GLANCE_BYTES]) and _is_base64(data):
            self._fold(data)
            return
        for start in range(0, len(data), _PIECE_BYTES):
            piece = data[start : start + _PIECE_BYTES]
            rest = piece.translate(None, _BASE64)
            if rest:
                self._punctuation += sum(map(rest.count, b",[{"))
                self._quotes += rest.count(b'"') - piece.count(b'\\"')
            elif len(piece) == _PIECE_BYTES:
                self._fold(piece)
                continue
            self._text += piece
        if self._quotes > 2 * MAX_STRINGS:
            raise Rejected(Fault.TOO_LARGE, f"The body has over {MAX_STRINGS} strings.")
        if self._punctuation > MAX_PUNCTUATION:
            message = f"The body has over {MAX_PUNCTUATION} commas and opening brackets."
            raise Rejected(Fault.TOO_LARGE, message)

    def parse(self) -> Json:
        try:
            document = orjson.loads(self._text)
        except orjson.JSONDecodeError:
            # The Python engines take more than strict JSON: a BOM, NaN, half a surrogate pair.
            document = self.rewrite()
        if not isinstance(document, dict):
            raise Rejected(Fault.MALFORMED, "The body must be a JSON object.")
        return document

    def rewrite(self, edit: Callable[[Json], None] | None = None) -> Any:
        """Write the document anew. Unlike orjson, `json` keeps integers of any size."""
        try:
            document = json.loads(self._text)
            if edit:
                edit(document)
            text = json.dumps(document, ensure_ascii=False, separators=(",", ":"))
        except ValueError as error:
            raise Rejected(Fault.MALFORMED, f"The body is not JSON: {error}.") from None
        self._replace(0, text.encode(errors="backslashreplace"))
        return document

    def append(self, member: bytes) -> None:
        """Add a member to an object that has others, leaving every other byte as it was."""
        self._replace(self._text.rindex(b"}"), b",%b}" % member)

    def set_model(self, name: str) -> None:
        """Leave every other byte as it was, where the first `model` is the one that counts."""
        member = b'"model":%b' % orjson.dumps(name)
        text = _MODEL.sub(lambda _: member, self._text, count=1)
        with suppress(orjson.JSONDecodeError):
            if orjson.loads(text).get("model") == name:
                self._replace(0, text)
                return
        del text
        self.rewrite(lambda document: document.update(model=name))

    def forget(self) -> None:
        self._text, self._folds, self.size = bytearray(), [], 0
        self.is_forgotten = True
        if self._on_forget:
            self._on_forget()

    def pieces(self) -> Iterable[bytes]:
        """Return the bytes to send, unfolded, and copied only as each is asked for."""
        if self.size <= _SLICE_BYTES and not self._folds:
            return (bytes(self._text),)
        return _unfolded(self._text, self._folds)

    def unfolded(self, text: bytes) -> Iterator[bytes]:
        """As `pieces`, for text that was taken from the document."""
        return _unfolded(text, self._folds)

    def hidden_bytes(self, text: bytes | bytearray) -> int:
        """Return how much longer text from the document was before folding."""
        if not self._folds or _MARK not in text:
            return 0
        return sum(map(len, _unfolded(text, self._folds))) - len(text)

    def _replace(self, start: int, text: bytes) -> None:
        self._text[start:] = text
        self.size = len(self._text) + self.hidden_bytes(self._text)

    def _fold(self, piece: bytes) -> None:
        self._text += piece[:_KEPT_BYTES] + _STUB % len(self._folds)
        self._folds.append(piece[_KEPT_BYTES:])


def _is_base64(data: bytes) -> bool:
    return not data.translate(None, _BASE64)


def _unfolded(text: bytes | bytearray, folds: list[bytes]) -> Iterator[bytes]:
    start = 0
    while start < len(text):
        end = start + _SLICE_BYTES
        stub = text.find(_MARK, start, end + len(_MARK)) if folds else -1
        yield bytes(memoryview(text)[start : end if stub < 0 else stub])
        if stub >= 0:
            end = stub + _STUB_BYTES
            yield folds[int(text[stub + len(_MARK) : end], 16)]
        start = end
