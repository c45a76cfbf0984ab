"""A request's body: parsed once, and sent on with as few edits as can be.

Images and sound make a body large but say nothing that admission needs. As they arrive, their
base64 is folded out of the JSON text, so that parsing never holds up the other streams.
"""

import json
import re
import secrets
import string
from collections.abc import Callable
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
_KEPT_BYTES = 8  # A piece may begin inside an escape such as \u00e9.
_MARK = b"fold" + secrets.token_hex(8).encode()
_STUB = _MARK + b"%08x"  # With the number of the fold.
_STUBS = re.compile(_MARK + rb"(.{8})")
_HIDDEN_BYTES = _PIECE_BYTES - _KEPT_BYTES - len(_STUB % 0)


def folded_bytes(text: bytes) -> int:
    """Return how much longer a string of the document was before folding."""
    return text.count(_MARK) * _HIDDEN_BYTES


class Body:
    __slots__ = ("_folds", "_parts", "_punctuation", "_quotes", "size")

    def __init__(self) -> None:
        self.size = 0  # As received.
        self._parts: list[bytes] = []
        self._folds: list[bytes] = []
        self._punctuation = self._quotes = 0

    @property
    def is_folded(self) -> bool:
        return bool(self._folds)

    @property
    def is_large(self) -> bool:
        return self.size > _LARGE_BYTES

    def add(self, data: bytes) -> None:
        self.size += len(data)
        if self.size <= _LARGE_BYTES:
            self._parts.append(data)
            return
        for start in range(0, len(data), _PIECE_BYTES):
            piece = data[start : start + _PIECE_BYTES]
            rest = piece.translate(None, _BASE64)
            if rest:
                self._punctuation += sum(map(rest.count, b",[{"))
                self._quotes += rest.count(b'"') - piece.count(b'\\"')
            elif len(piece) == _PIECE_BYTES:
                self._folds.append(piece[_KEPT_BYTES:])
                piece = piece[:_KEPT_BYTES] + _STUB % (len(self._folds) - 1)
            self._parts.append(piece)
        if self._quotes > 2 * MAX_STRINGS:
            raise Rejected(Fault.TOO_LARGE, f"The body has over {MAX_STRINGS} strings.")
        if self._punctuation > MAX_PUNCTUATION:
            message = f"The body has over {MAX_PUNCTUATION} commas and opening brackets."
            raise Rejected(Fault.TOO_LARGE, message)

    def parse(self) -> Json:
        text = b"".join(self._parts)
        self._parts = [text]
        try:
            document = orjson.loads(text)
        except orjson.JSONDecodeError:
            # The Python engines take more than strict JSON: a BOM, NaN, half a surrogate pair.
            document = self.rewrite()
        if not isinstance(document, dict):
            raise Rejected(Fault.MALFORMED, "The body must be a JSON object.")
        return document

    def rewrite(self, edit: Callable[[Json], None] | None = None) -> Any:
        """Write the document anew. Unlike orjson, `json` keeps integers of any size."""
        try:
            document = json.loads(self._parts[0])
            if edit:
                edit(document)
            text = json.dumps(document, ensure_ascii=False, separators=(",", ":"))
        except ValueError as error:
            raise Rejected(Fault.MALFORMED, f"The body is not JSON: {error}.") from None
        self._parts = [text.encode(errors="backslashreplace")]
        return document

    def append(self, member: bytes) -> None:
        """Add a member to an object that has others, leaving every other byte as it was."""
        text = self._parts[0]
        self._parts = [b"".join((memoryview(text)[: text.rindex(b"}")], b",", member, b"}"))]

    def forget(self) -> None:
        self._parts, self._folds = [], []

    def pieces(self) -> list[bytes]:
        """Return the bytes to send, unfolded."""
        if not self._folds:
            return self._parts.copy()
        pieces: list[bytes] = _STUBS.split(self._parts[0])
        pieces[1::2] = [self._folds[int(number, 16)] for number in pieces[1::2]]
        return pieces
