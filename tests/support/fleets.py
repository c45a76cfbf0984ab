"""Several gateway processes on one Redis."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

from tests.support.gateways import gateway_process, until


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


async def sharing(gateways, count=None):
    """Wait until all are on Redis and know of each other."""
    for gateway in gateways:

        async def settled(gateway=gateway):
            known = await gateway.metric("kneegate_gateways")
            degraded = await gateway.metric("kneegate_redis_degraded")
            return known == (count or len(gateways)) and not degraded

        await until(settled, 60)


@asynccontextmanager
async def fleet(*replicas, count=3, **settings):
    async with AsyncExitStack() as stack:
        starting = [gateway_process(*replicas, **settings) for _ in range(count)]
        gateways = await asyncio.gather(*map(stack.enter_async_context, starting))
        await sharing(gateways)
        yield gateways
