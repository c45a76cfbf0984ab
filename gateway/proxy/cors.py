"""Letting pages from the listed origins call the gateway, and no others."""

import re
from collections.abc import Sequence

from gateway.proxy.request import HttpRequest

_PREFLIGHT_CACHE_S = 7200  # The most that Chromium heeds.
_PRINTABLE = re.compile(r"[ -~]+")


class Cors:
    """Keys travel in headers and never in cookies, so credentials are not allowed."""

    def __init__(self, origins: Sequence[str]) -> None:
        self._origins = frozenset(origins)

    def headers(self, request: HttpRequest) -> bytes:
        """Return what every answer to this request carries, errors included."""
        origin = "*" if "*" in self._origins else request.headers.get("origin", "")
        if origin not in self._origins:
            return b"vary: origin\r\n"
        lines = f"vary: origin\r\naccess-control-allow-origin: {origin}\r\n"
        if request.method != "OPTIONS":
            return f"{lines}access-control-expose-headers: *\r\n".encode()
        # A wildcard would not cover Authorization.
        asked = request.headers.get("access-control-request-headers", "")
        if _PRINTABLE.fullmatch(asked):
            lines += f"access-control-allow-headers: {asked}\r\n"
        lines += "access-control-allow-methods: GET, POST, DELETE\r\n"
        return f"{lines}access-control-max-age: {_PREFLIGHT_CACHE_S}\r\n".encode()
