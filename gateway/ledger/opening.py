"""The ledger that the settings ask for."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from gateway.errors import UsageError
from gateway.ledger import Ledger
from gateway.ledger.memory import MemoryLedger


@asynccontextmanager
async def open_ledger(
    redis_url: str | None, namespace: str, lease_ttl_s: float
) -> AsyncIterator[Ledger]:
    if redis_url is not None:
        raise UsageError("REDIS_URL: this build has no Redis ledger")
    yield MemoryLedger()


async def probe(redis_url: str, namespace: str) -> str:
    """Describe the Redis at this URL in one line, or raise `UsageError`."""
    raise UsageError("REDIS_URL: this build has no Redis ledger")
