"""The callers' connections, and a bound on those that no principal's share pays for."""

import asyncio
from collections import OrderedDict
from typing import Generic, Protocol, TypeVar

_GROUP_BYTES = 32 * 2**20
_CONNECTION_BYTES = 4096
_OTHER_FILES = 128  # For probes, Redis and the admin port.


class _Closable(Protocol):
    transport: asyncio.Transport
    task: asyncio.Task[None] | None
    deadline: float


Connection = TypeVar("Connection", bound=_Closable)


class _Group(Generic[Connection]):
    """Connections that make way for newer ones, the oldest first."""

    def __init__(self) -> None:
        self.members: OrderedDict[Connection, int] = OrderedDict()
        self._held_bytes = 0

    def weigh(self, connection: Connection, held_bytes: int) -> None:
        held_bytes += _CONNECTION_BYTES
        self._held_bytes += held_bytes - self.members.get(connection, 0)
        self.members[connection] = held_bytes
        while self._held_bytes > _GROUP_BYTES:
            self.close_oldest()

    def discard(self, connection: Connection) -> None:
        self._held_bytes -= self.members.pop(connection, 0)

    def close_oldest(self) -> None:
        oldest = next(iter(self.members))
        self.discard(oldest)
        oldest.transport.abort()


class Connections(Generic[Connection]):
    """Those that have shown no key yet are kept apart, so that they push out only each other."""

    def __init__(self, head_timeout_s: float, most_files: int) -> None:
        self.head_timeout_s = head_timeout_s
        self._most_files = most_files - _OTHER_FILES
        self._strangers, self._resting = _Group[Connection](), _Group[Connection]()
        self._busy: set[Connection] = set()

    def all(self) -> list[Connection]:
        return [*self._strangers.members, *self._resting.members, *self._busy]

    def opened(self, connection: Connection) -> None:
        groups = self._strangers, self._resting
        # A busy connection may need a second file, to its replica.
        if sum(len(each.members) for each in groups) + 2 * len(self._busy) >= self._most_files:
            larger = max(groups, key=lambda each: len(each.members))
            if larger.members:
                larger.close_oldest()
        self._strangers.weigh(connection, 0)

    def closed(self, connection: Connection) -> None:
        self._strangers.discard(connection)
        self._resting.discard(connection)
        self._busy.discard(connection)

    def vouch(self, connection: Connection) -> None:
        self.closed(connection)
        self._busy.add(connection)

    def rest(self, connection: Connection) -> None:
        if connection in self._busy:
            self._busy.remove(connection)
            self._resting.weigh(connection, 0)

    def weigh(self, connection: Connection, held_bytes: int) -> None:
        if connection in self._resting.members:
            self._resting.weigh(connection, held_bytes)
        elif connection in self._strangers.members:
            self._strangers.weigh(connection, held_bytes)

    def close_overdue(self, now: float) -> None:
        for each in [*self._strangers.members, *self._resting.members]:
            if not each.task and each.deadline <= now:
                each.transport.abort()
