"""The ledger that the settings ask for. Only a gateway that uses redis-py pays for its import."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from operator import is_not

from gateway.errors import UsageError
from gateway.fleet_file import FleetFile
from gateway.ledger import Ledger, agreement
from gateway.ledger.agreement import Terms
from gateway.ledger.keeping import keeping, load, store_for
from gateway.ledger.memory import MemoryLedger
from gateway.ledger.messages import LinkError, Misconfigured
from gateway.ledger.saving import Saving, SharedSaving
from gateway.ledger.session import Session
from gateway.ledger.terms import terms_of
from gateway.principals import Principals
from gateway.settings import Settings

_PROBE_S = 3.0
_FILES_EVERY_S = 0.5


@asynccontextmanager
async def ledger_for(
    settings: Settings, principals: Principals | None, fleet_file: FleetFile | None = None
) -> AsyncIterator[Ledger]:
    """Open the ledger of a gateway, with the budgets that its last run left."""
    store = store_for(settings)
    saved = load(store, required=settings.state_dir is not None)
    now = asyncio.get_running_loop().time()
    if settings.redis_url is None:
        ledger = MemoryLedger()
        async with keeping(Saving(ledger, saved, now), store):
            yield ledger
        return
    url, namespace = settings.redis_url.get_secret_value(), settings.redis_namespace
    session = _session(url, namespace, settings.lease_ttl, settings.expected_gateways)
    session.restore(saved)
    terms = partial(terms_of, settings, principals, fleet_file)
    session.state_terms(terms())
    saving = SharedSaving(session.ledger, saved, now)
    # The last save comes after the leaving, and so holds just what Redis was never told.
    async with keeping(saving, store), _joined(session), AsyncExitStack() as stack:
        if files := [file for file in (principals, fleet_file) if file]:
            stack.callback(asyncio.create_task(_restate(session, files, terms)).cancel)
        yield session.ledger


@asynccontextmanager
async def open_ledger(redis_url: str, namespace: str, lease_ttl_s: float) -> AsyncIterator[Ledger]:
    """Open a ledger on Redis that keeps nothing on disk."""
    expected_gateways = Settings().expected_gateways
    async with _joined(_session(redis_url, namespace, lease_ttl_s, expected_gateways)) as ledger:
        yield ledger


async def probe(redis_url: str, namespace: str) -> str:
    """Describe the Redis at this URL in one line, or raise `UsageError`."""
    info, terms, round_trip_s = await _describe(redis_url, namespace)
    if info.get("role") != "master":
        raise UsageError("REDIS_URL: this server is a read-only replica; name the primary")
    name = "Valkey" if "valkey_version" in info else "Redis"
    return (
        f"{name} {info.get(f'{name.lower()}_version')}, round trip {round_trip_s * 1000:.1f} ms, "
        f"gateways in namespace {namespace}: {len(terms)}"
    )


async def differences(redis_url: str, namespace: str, own: Terms) -> list[str]:
    """Return a line for each setting in which a running gateway differs, or raise `UsageError`."""
    _, others, _ = await _describe(redis_url, namespace)
    return agreement.differences(own, others)


def describe_state(settings: Settings) -> str:
    """Say where budgets outlive a restart, or raise `UsageError` where `serve` would."""
    if (store := store_for(settings)) is None:
        return "none, since there are no budgets"
    # Nothing is created, since the user who checks may not be the one who serves.
    nearest = next(filter(os.path.exists, [store.path, *store.path.absolute().parents]))
    if os.access(nearest, os.W_OK) and nearest.is_dir() != (nearest == store.path):
        return f"budgets are saved in {store.path}"
    problem = f"{store.path} cannot be written, because of {nearest}"
    if settings.state_dir:
        raise UsageError(f"STATE_DIR: {problem}")
    return f"none, so a restart may refill budgets: {problem}; set STATE_DIR to keep them"


def _session(redis_url: str, namespace: str, lease_ttl_s: float, gateways: int) -> Session:
    from gateway.ledger.redis_link import RedisLink

    return Session(RedisLink(redis_url, namespace), lease_ttl_s, gateways)


@asynccontextmanager
async def _joined(session: Session) -> AsyncIterator[Ledger]:
    """Starts even if Redis is down, but not with a wrong password, certificate or server."""
    try:
        await session.started.wait()
        if isinstance(session.error, Misconfigured):
            raise UsageError(f"REDIS_URL: {session.error}")
        yield session.ledger
    finally:
        await session.close()


async def _restate(
    session: Session, files: Sequence[Principals | FleetFile], terms: Callable[[], Terms]
) -> None:
    stated = [file.content for file in files]
    while True:
        await asyncio.sleep(_FILES_EVERY_S)
        if any(map(is_not, stated, contents := [file.content for file in files])):
            stated = contents
            session.state_terms(await asyncio.to_thread(terms))


async def _describe(redis_url: str, namespace: str) -> tuple[dict[str, str], list[Terms], float]:
    from gateway.ledger.redis_link import RedisLink

    link = RedisLink(redis_url, namespace)
    try:
        async with asyncio.timeout(_PROBE_S):
            await link.connect()
            return await link.describe()
    except (LinkError, TimeoutError) as error:
        raise UsageError(f"REDIS_URL: {str(error) or 'Redis does not answer'}") from None
    finally:
        await link.close()
