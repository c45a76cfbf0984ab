"""The framing of a caller's request: its head, and the chunks of its body."""

import re
from contextlib import suppress
from itertools import chain
from urllib.parse import unquote

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser, parse_url
from multidict import CIMultiDict

from gateway.proxy.errors import Fault, Rejected

MAX_HEAD_BYTES = 65536
MAX_HEADERS = 128
MAX_HEADER_BYTES = 16384  # A token from single sign-on can pass the usual 8 KB.
MAX_TARGET_BYTES = 8190

_HEAD_COPIES = 4  # As bytes, as text of up to two bytes a character, and for the replica.
_HEADER_OBJECT_BYTES = 320
_BLANK_LINE = re.compile(rb"\n\r\n")
_NO_HEADERS: CIMultiDict[str] = CIMultiDict()


class HttpRequest:
    """A head. One that cannot be served has a `fault`, which is for the caller."""

    __slots__ = (
        "body_bytes",
        "fault",
        "headers",
        "held_bytes",
        "is_http_1_1",
        "keep_alive",
        "method",
        "raw_headers",
        "target",
    )

    def __init__(self, head: bytes) -> None:
        self.method = self.target = self.fault = ""
        self.is_http_1_1 = self.keep_alive = False
        self.body_bytes: int | None = 0  # None: it comes in chunks.
        self.raw_headers: list[tuple[bytes, bytes]] = []
        self.headers = _NO_HEADERS
        try:
            self._parse(head)
        except (HttpParserError, ValueError):
            # The parser's own message could quote a key.
            self.fault = "The request is not valid HTTP/1.1."
        self.held_bytes = _HEAD_COPIES * len(head) + _HEADER_OBJECT_BYTES * len(self.raw_headers)

    @property
    def path(self) -> str:
        try:
            return unquote(parse_url(self.target.encode("latin-1")).path or b"")
        except HttpParserError:
            return ""

    def _parse(self, head: bytes) -> None:
        if len(head) >= MAX_HEAD_BYTES or head.count(b"\n") > MAX_HEADERS + 2:
            self.fault = f"A request may have {MAX_HEADERS} headers, in {MAX_HEAD_BYTES} bytes."
            return
        parser = HttpRequestParser(self)
        try:  # noqa: SIM105 (`suppress` would cost every request a microsecond)
            parser.feed_data(head)
        except HttpParserUpgrade:
            pass  # The offer is declined by answering as usual.
        self.method = parser.get_method().decode()
        self.is_http_1_1 = parser.get_http_version() == "1.1"
        if len(head) > MAX_HEADER_BYTES and any(
            len(v) > MAX_HEADER_BYTES for _, v in self.raw_headers
        ):
            self.fault = f"A header is over {MAX_HEADER_BYTES} bytes."
        headers = self.headers = CIMultiDict(
            [
                (n.decode(), v.rstrip().decode("utf-8", "surrogateescape"))
                for n, v in self.raw_headers
            ]
        )
        if "transfer-encoding" not in headers:
            self.body_bytes = int(headers.get("content-length", 0))
        elif ",".join(headers.getall("transfer-encoding")).lower() == "chunked":
            self.body_bytes = None
        else:
            self.fault = "The only Transfer-Encoding that is read is `chunked`."
        closes = "close" in headers.get("connection", "").lower()
        self.keep_alive = self.is_http_1_1 and not closes and not self.fault

    # The parser calls what follows.

    def on_url(self, target: bytes) -> None:
        self.target = target.decode("latin-1")
        if len(target) > MAX_TARGET_BYTES:
            self.fault = f"The path and query are over {MAX_TARGET_BYTES} bytes."

    def on_header(self, name: bytes, value: bytes) -> None:
        self.raw_headers.append((name, value))


def may_begin_a_head(data: bytes) -> bool:
    try:
        with suppress(HttpParserUpgrade):
            HttpRequestParser(None).feed_data(data)
    except HttpParserError:
        return False
    return True


class Chunks:
    """Takes the framing off a chunked body."""

    def __init__(self) -> None:
        self.ended = False
        self._data = bytearray()
        self._parser: HttpRequestParser | None = HttpRequestParser(self)
        self.feed(b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n")

    def feed(self, framed: bytes) -> tuple[bytes, int]:
        """Return the data, and how many of the bytes were this body's and not the next request's.

        The parser does not say where it ended, so it is fed up to each place where it could:
        a blank line, which may have begun in the bytes before these.
        """
        assert self._parser
        used = 0
        for end in chain((1, 2), map(re.Match.end, _BLANK_LINE.finditer(framed)), [len(framed)]):
            try:
                self._parser.feed_data(framed[used:end])
            except (HttpParserError, HttpParserUpgrade):
                raise Rejected(Fault.MALFORMED, "The body's chunks are not valid.") from None
            used = end
            if self.ended:
                break
        data, self._data = self._data, bytearray()
        return bytes(data), used

    def close(self) -> None:
        self._parser = None  # It refers back to this object.

    # The parser calls what follows.

    def on_body(self, data: bytes) -> None:
        self._data += data

    def on_message_complete(self) -> None:
        self.ended = True
