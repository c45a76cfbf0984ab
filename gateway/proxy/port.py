"""The listening socket, and aiohttp's server on it with neither router nor middleware."""

import asyncio
import logging
import resource
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aiohttp import web
from aiohttp.http import HttpProcessingError

from gateway.errors import UsageError
from gateway.proxy.front import Front
from gateway.setting_types import Endpoint

MAX_HEADERS = 128
MAX_HEADER_BYTES = 16384  # A token from single sign-on can pass aiohttp's 8 KB.

_KEEP_ALIVE_S = 620.0  # Longer than any cloud's load balancer keeps an idle connection.

log = logging.getLogger(__name__)


def _is_our_mistake(record: logging.LogRecord) -> bool:
    """aiohttp would log the line that it could not parse, which may hold a key."""
    error = record.exc_info and record.exc_info[1]
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


log.addFilter(_is_our_mistake)


@asynccontextmanager
async def listening(front: Front, wanted: Endpoint) -> AsyncIterator[Endpoint]:
    _allow_many_sockets()
    server = web.Server(
        front.handle,
        handler_cancellation=True,
        access_log=None,
        logger=log,
        keepalive_timeout=_KEEP_ALIVE_S,
        max_headers=MAX_HEADERS,
        max_field_size=MAX_HEADER_BYTES,
    )
    try:
        listener = await asyncio.get_running_loop().create_server(server, *wanted, backlog=4096)
    except OSError as error:
        raise UsageError(
            f"KNEEGATE_LISTEN is '{wanted}': give a free address of this machine ({error.strerror})"
        ) from None
    try:
        yield wanted._replace(port=listener.sockets[0].getsockname()[1])
    finally:
        listener.close()
        server.pre_shutdown()
        await server.shutdown(timeout=1)


def _allow_many_sockets() -> None:
    """Each stream takes two, and the usual soft limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
