"""A file that is read again when it changes, and stays in use as it last read without a mistake."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Generic

from gateway.errors import UsageError
from gateway.toml_file import Content

log = logging.getLogger(__name__)


class FollowedFile(Generic[Content]):
    def __init__(
        self,
        kind: str,
        path: Path,
        read: Callable[[Path], Content],
        reread: Callable[[Path], Awaitable[Content]],
    ) -> None:
        """Both readers raise `UsageError`. `reread` must let streams flow meanwhile."""
        self.path = path
        self.fault: str | None = None  # Why the file as it now stands is not in use.
        self.on_change: Callable[[], None] = lambda: None
        self._kind = kind
        self._reread = reread
        self._stamp = stamp_of(path)
        self.content = read(path)

    async def follow(self, every_s: float = 0.5) -> None:
        """Take up each change of the file, until cancelled."""
        seen = self._stamp
        while True:
            await asyncio.sleep(every_s)
            before, seen = seen, stamp_of(self.path)
            # Half of a file may be valid, so wait until whoever writes it has stopped.
            if seen == before != self._stamp:
                await self.reload()

    async def reload(self) -> None:
        """Read the file now. A mistake in it is logged, and the last good one stays in use."""
        stamp = stamp_of(self.path)
        try:
            content = await self._reread(self.path)
        except Exception as error:  # Or no later change would be read, and nothing would say so.
            fault = str(error) if isinstance(error, UsageError) else f"{self.path}: {error!r}"
            if fault != self.fault:
                log.error("Keeping the last good %s file. %s", self._kind, fault)
            self.fault = fault
            if not isinstance(error, OSError):  # Failing to start the reader is worth a retry.
                self._stamp = stamp
            return
        if stamp == stamp_of(self.path):
            self.content, self._stamp, self.fault = content, stamp, None
            log.info("Read %s from %s", content, self.path)
            self.on_change()


def stamp_of(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
