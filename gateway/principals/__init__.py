"""Who a request comes from, by the principals file as it last read without a mistake."""

import asyncio
import logging
from collections.abc import Container, Mapping
from pathlib import Path

from multidict import MultiMapping

from gateway.errors import UsageError
from gateway.principals.file import digest_of, read_roster
from gateway.principals.rereading import reread_roster
from policies.principal import Principal

_LONGEST_NAME = 256

log = logging.getLogger(__name__)


class Unidentified(Exception):
    """The request is from nobody known. The message is for the caller."""


class Principals:
    def __init__(self, path: Path) -> None:
        self.fault: str | None = None  # Why the file as it now stands is not in use.
        self._path = path
        self._stamp = _stamp(path)
        self._roster = read_roster(path)

    @property
    def listed(self) -> Mapping[str, Principal]:
        return self._roster.listed

    @property
    def trusted_header(self) -> str | None:
        return self._roster.trusted_header

    def allowed_models(self) -> dict[str, frozenset[str] | None]:
        """Return them by principal. None allows all."""
        allowed = {name: each.models for name, each in self._roster.listed.items()}
        return allowed | {"[unlisted]": self._roster.unlisted_limits.get("models")}

    def unserved_models(self, served: Container[str]) -> list[str]:
        """Return a line for each model that the file names and no replica lists."""
        return [
            f"{self._path}: {place}.models names {model!r}, which no replica lists."
            for model, place in self._roster.named_models.items()
            if model not in served
        ]

    def identify(self, headers: MultiMapping[str]) -> Principal:
        roster = self._roster
        if roster.trusted_header and (names := headers.getall(roster.trusted_header, None)):
            return self._named(names)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else ""
        keys = bearer, headers.get("x-api-key", "")
        for key in keys:
            # Looking up the digest keeps the time taken from telling anything of a key.
            if key and (principal := roster.by_digest.get(digest_of(key))):
                return principal
        if not any(keys):
            raise Unidentified("Send an API key, as `Authorization: Bearer KEY` or `x-api-key`.")
        if any(len(key) == 64 for key in keys):
            raise Unidentified("Unknown API key. One of 64 hex digits is listed by its digest.")
        raise Unidentified("Unknown API key.")

    async def follow(self, every_s: float = 0.5) -> None:
        """Take up each change of the file, until cancelled."""
        seen = self._stamp
        while True:
            await asyncio.sleep(every_s)
            before, seen = seen, _stamp(self._path)
            # Half of a file may be valid, so wait until whoever writes it has stopped.
            if seen == before != self._stamp:
                await self.reload()

    async def reload(self) -> None:
        """Read the file now. A mistake in it is logged, and the last good one stays in use."""
        stamp = _stamp(self._path)
        try:
            roster = await reread_roster(self._path)
        except (UsageError, OSError) as error:
            if str(error) != self.fault:
                log.error("Keeping the last good principals. %s", error)
            self.fault = str(error)
            if isinstance(error, UsageError):  # Failing to start the reader is worth a retry.
                self._stamp = stamp
            return
        if stamp == _stamp(self._path):
            self._roster, self._stamp, self.fault = roster, stamp, None
            log.info("Read %d principals from %s", len(roster.listed), self._path)

    def _named(self, names: list[str]) -> Principal:
        name = names[0].strip()
        # With two values, one is the caller's own claim, and nothing says which.
        if len(names) > 1 or not 0 < len(name) <= _LONGEST_NAME or not name.isprintable():
            raise Unidentified(
                f"The identity header needs one name of up to {_LONGEST_NAME} characters."
            )
        roster = self._roster
        return roster.listed.get(name) or Principal(name, listed=False, **roster.unlisted_limits)


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
