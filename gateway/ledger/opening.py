"""The ledger that the settings ask for. Only a gateway that uses redis-py pays for its import."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import orjson

from gateway.errors import UsageError
from gateway.ledger import Ledger
from gateway.ledger.memory import MemoryLedger
from gateway.ledger.messages import LinkError, Misconfigured
from gateway.ledger.session import Session

_PROBE_S = 3.0


@asynccontextmanager
async def open_ledger(
    redis_url: str | None, namespace: str, lease_ttl_s: float
) -> AsyncIterator[Ledger]:
    """Starts even if Redis is down, but not with a wrong password or certificate."""
    if redis_url is None:
        yield MemoryLedger()
        return
    from gateway.ledger.redis_link import RedisLink

    session = Session(RedisLink(redis_url, namespace), lease_ttl_s)
    try:
        await session.started.wait()
        if isinstance(session.error, Misconfigured):
            raise UsageError(f"REDIS_URL: {session.error}")
        yield session.ledger
    finally:
        await session.close()


async def probe(redis_url: str, namespace: str) -> str:
    """Describe the Redis at this URL in one line, or raise `UsageError`."""
    from gateway.ledger.redis_link import RedisLink

    link = RedisLink(redis_url, namespace)
    try:
        async with asyncio.timeout(_PROBE_S):
            await link.connect()
            info, deadlines, round_trip_s = await link.describe()
    except (LinkError, TimeoutError) as error:
        raise UsageError(f"REDIS_URL: {str(error) or 'Redis does not answer'}") from None
    finally:
        await link.close()
    if info.get("role") != "master":
        raise UsageError("REDIS_URL: this server is a read-only replica; name the primary")
    if info.get("cluster_enabled") == "1":
        raise UsageError("REDIS_URL: this server is in cluster mode; use a single primary")
    name = "Valkey" if "valkey_version" in info else "Redis"
    now = int(info.get("server_time_usec", 0)) / 1e6
    gateways = sum(deadline > now for deadline in orjson.loads(deadlines or "{}").values())
    return (
        f"{name} {info.get(f'{name.lower()}_version')}, round trip {round_trip_s * 1000:.1f} ms, "
        f"gateways in namespace {namespace}: {gateways}"
    )
