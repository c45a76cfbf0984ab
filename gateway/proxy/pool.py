"""Connections to the replicas, kept open between requests."""

import asyncio
from collections import defaultdict

from gateway.proxy.upstream import Connection
from gateway.replicas.probing import Endpoint

IDLE_S = 3.0  # The engines close an idle connection after five.


class ConnectionPool:
    def __init__(self, connect_timeout_s: float) -> None:
        self._connect_timeout_s = connect_timeout_s
        self._idle: defaultdict[str, list[Connection]] = defaultdict(list)

    def take(self, replica: str) -> Connection | None:
        idle = self._idle[replica]
        while idle:
            connection = idle.pop()
            if not connection.transport.is_closing():
                return connection
        return None

    async def connect(self, endpoint: Endpoint) -> Connection:
        """Raises OSError, which covers timeouts and TLS."""
        async with asyncio.timeout(self._connect_timeout_s):
            _, connection = await asyncio.get_running_loop().create_connection(
                Connection,
                endpoint.host,
                endpoint.port,
                ssl=endpoint.tls,
                server_hostname=endpoint.server_hostname,
            )
        return connection

    def give_back(self, replica: str, connection: Connection, now: float) -> None:
        if connection.reusable:
            connection.idle_since = now
            self._idle[replica].append(connection)
        else:
            connection.close()

    def sweep(self, now: float) -> None:
        for replica, idle in list(self._idle.items()):
            stale = [each for each in idle if now - each.idle_since >= IDLE_S]
            for connection in stale:
                connection.close()
            del idle[: len(stale)]  # The oldest are first.
            if not idle:
                del self._idle[replica]
