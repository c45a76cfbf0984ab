"""The certificate that the callers' port shows."""

import logging
import ssl
import time
from pathlib import Path
from typing import NoReturn

from gateway.errors import UsageError
from gateway.followed_file import stamp_of

_READ_AGAIN_S = 1.0

log = logging.getLogger(__name__)


class Certificate:
    """Takes up a renewed certificate, and keeps the last good one while its files disagree."""

    def __init__(self, cert_file: Path, key_file: Path | None) -> None:
        self._files = cert_file, key_file
        self._stamps = self._stamp()
        self._context = server_context(*self._files)
        self._checked_at = time.monotonic()

    def context(self) -> ssl.SSLContext:
        if (now := time.monotonic()) - self._checked_at >= _READ_AGAIN_S:
            self._checked_at = now
            if (stamps := self._stamp()) != self._stamps:
                self._stamps = stamps
                self._read_again()
        return self._context

    def _read_again(self) -> None:
        try:
            self._context = server_context(*self._files)
        except UsageError as error:
            log.error("Keeping the last good certificate. %s", error)
        else:
            log.info("Read a new certificate from %s", self._files[0])

    def _stamp(self) -> list[object]:
        return [stamp_of(file) for file in self._files if file]


def server_context(cert_file: Path, key_file: Path | None) -> ssl.SSLContext:
    """Without `key_file`, the key stands in the certificate's file. Raises `UsageError`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(cert_file, key_file, password=_refuse_passphrase)
    except OSError as error:
        if getattr(error, "reason", None) == "KEY_VALUES_MISMATCH":
            fix = "KNEEGATE_TLS_KEY_FILE belongs to another certificate"
        else:
            fix = (
                "give a PEM certificate in KNEEGATE_TLS_CERT_FILE, "
                f"and its PEM key in KNEEGATE_TLS_KEY_FILE ({error.strerror})"
            )
        raise UsageError(f"TLS cannot be set up: {fix}") from None
    return context


def _refuse_passphrase() -> NoReturn:
    """OpenSSL would otherwise ask for it on the terminal."""
    raise UsageError("TLS cannot be set up: KNEEGATE_TLS_KEY_FILE must have no passphrase")
