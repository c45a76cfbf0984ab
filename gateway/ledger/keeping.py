"""Keeps a ledger's budgets on disk while it runs, so that a restart refills none of them."""

import asyncio
import hashlib
import logging
import os
import secrets
import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from gateway.errors import UsageError
from gateway.ledger.saving import Saving
from gateway.ledger.store import Damaged, Saved, Store
from gateway.settings import Settings

_SAVE_EVERY_S = 0.25
_FAILURES = OSError, sqlite3.Error

log = logging.getLogger(__name__)


def store_for(settings: Settings) -> Store | None:
    """Return None for a gateway with neither budgets nor a fleet to remember."""
    if not (settings.principals_file or settings.redis_url):
        return None
    directory = settings.state_dir or _default_directory(settings)
    return Store(directory / f"{settings.redis_namespace}.sqlite3", secrets.token_hex(6))


def _default_directory(settings: Settings) -> Path:
    """One user may run unrelated gateways, whose principals happen to have the same names."""
    file = settings.principals_file.absolute() if settings.principals_file else ""
    url = settings.redis_url.get_secret_value() if settings.redis_url else ""
    server = url.rpartition("@")[2].partition("?")[0]  # So that a new password changes nothing.
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    name = hashlib.sha256(os.fsencode(f"{file}{server}")).hexdigest()[:12]
    return Path(home if os.path.isabs(home) else "/var/lib", "kneegate", name)


def load(store: Store | None, required: bool) -> Saved:
    if store is None:
        return Saved()
    try:
        try:
            return store.load()
        except Damaged as error:
            log.warning("The budgets saved in %s are lost: %s.", store.path, error)
            return store.load()
    except _FAILURES as error:
        if required:
            raise UsageError(f"STATE_DIR: {_cannot_save(store, error)}") from None
        return Saved()  # The first attempt to save will say so.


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


@asynccontextmanager
async def keeping(saving: Saving, store: Store | None) -> AsyncIterator[None]:
    """Save a few times a second inside the block, and once more after it."""
    if store is None:
        yield
        return
    stopping = asyncio.Event()
    task = asyncio.create_task(_keep(saving, store, stopping))
    try:
        yield
    finally:
        stopping.set()
        await task


async def _keep(saving: Saving, store: Store, stopping: asyncio.Event) -> None:
    now, failing, last = asyncio.get_running_loop().time, False, False
    while not last:
        with suppress(TimeoutError):
            async with asyncio.timeout(_SAVE_EVERY_S):
                await stopping.wait()
        last = stopping.is_set()
        if (changes := saving.take_changes(last, now())) is None:
            continue
        try:
            saving.adopt(await asyncio.to_thread(store.save, changes), now())
        except _FAILURES as error:
            saving.put_back(changes, file_lost=isinstance(error, Damaged), now=now())
            if not failing:
                log.warning("A restart may refill budgets: %s.", _cannot_save(store, error))
            failing = True
        else:
            failing = False


def _cannot_save(store: Store, error: Exception) -> str:
    cause = getattr(error, "strerror", None) or error
    return f"{store.path} cannot be written ({cause}); give a STATE_DIR that can be"
