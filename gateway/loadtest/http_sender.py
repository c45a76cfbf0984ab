"""Sends planned requests to an OpenAI-compatible server, and times what streams back."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import aiohttp
import orjson
from aiohttp.http import HttpProcessingError

from gateway.loadtest.player import Clock
from gateway.loadtest.prompts import prompt_text, prompt_token_ids
from gateway.loadtest.records import Outcome, Record, outcome_of_error
from gateway.loadtest.schedule import Request

_DISCOVERY_TIMEOUT = aiohttp.ClientTimeout(total=5)
_CONTENT_FIELDS = ("content", "reasoning", "reasoning_content", "tool_calls")


class Api(StrEnum):
    TEXT = "text"
    TOKENS = "tokens"
    CHAT = "chat"


@dataclass(frozen=True, slots=True)
class Endpoint:
    """`url` is the server's root. `identities` has principals' own headers."""

    url: str
    api: Api = Api.TEXT
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)
    identities: Mapping[str, Mapping[str, str]] = field(default_factory=dict, repr=False)

    def headers(self, principal: str) -> dict[str, str]:
        common = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        return {**common, **self.identities.get(principal, {})}


def open_session() -> aiohttp.ClientSession:
    """Return a client with no limit of its own on connections or time.

    It reuses no connection: llama.cpp closes one unannounced after a stream, and the request
    that met the close would count as a failure.
    """
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


async def first_model(
    session: aiohttp.ClientSession, endpoint: Endpoint, principal: str
) -> str | None:
    try:
        async with session.get(
            f"{endpoint.url}/v1/models",
            headers=endpoint.headers(principal),
            timeout=_DISCOVERY_TIMEOUT,
            allow_redirects=False,
        ) as response:
            return str(orjson.loads(await response.read())["data"][0]["id"])
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError):
        return None


class HttpSender:
    """`salt` picks the prompts' words. A new one keeps earlier runs' caches out of this run."""

    def __init__(
        self, session: aiohttp.ClientSession, endpoint: Endpoint, salt: str | None = None
    ) -> None:
        self.api = endpoint.api
        self.salt = salt or secrets.token_hex(4)
        self._session = session
        self._endpoint = endpoint

    async def send(self, request: Request, record: Record, clock: Clock) -> Outcome:
        api = self.api
        route = "chat/completions" if api is Api.CHAT else "completions"
        headers = {"Content-Type": "application/json", **self._endpoint.headers(request.principal)}
        if request.is_batch:
            headers["x-kneegate-class"] = "batch"
        try:
            async with self._session.post(
                f"{self._endpoint.url}/v1/{route}",
                data=orjson.dumps(self._body(request)),
                headers=headers,
                allow_redirects=False,
            ) as response:
                if response.status == 200:
                    return await _read_stream(response, request, record, clock)
                await response.read()
        except aiohttp.ClientConnectorError:
            return _failed(record, "no_connection")
        except (aiohttp.ClientError, HttpProcessingError):
            return _failed(record, "cut_short")
        reason = response.headers.get("x-kneegate-reason")
        if api is Api.TEXT and response.status in (404, 405) and not reason:
            self.api = Api.CHAT  # Some servers offer nothing else.
            return await self.send(request, record, clock)
        record.reason = reason if reason and reason.isidentifier() else f"http_{response.status}"
        return outcome_of_error(response.status)

    def _body(self, request: Request) -> dict[str, object]:
        body: dict[str, object] = {"model": self._endpoint.model} if self._endpoint.model else {}
        if self.api is Api.CHAT:
            body["messages"] = [{"role": "user", "content": prompt_text(request, self.salt)}]
        elif self.api is Api.TEXT:
            body["prompt"] = prompt_text(request, self.salt)
        else:
            body["prompt"] = prompt_token_ids(request, self.salt)
        body |= {"ignore_eos": True} if request.forced else {"min_tokens": request.output_tokens}
        return body | {
            "max_tokens": request.token_limit,
            "stream": True,
            "stream_options": {"include_usage": True},
        }


async def _read_stream(
    response: aiohttp.ClientResponse, request: Request, record: Record, clock: Clock
) -> Outcome:
    finished = False
    try:
        async for line in response.content:
            if not line.startswith(b"data:"):
                continue
            if (data := line[5:].strip()) == b"[DONE]":
                finished = True
                continue
            event = orjson.loads(data)
            if error := event.get("error"):
                record.reason = "error_event"
                is_early = record.first_output_s is None and isinstance(error, dict)
                return outcome_of_error(error.get("code")) if is_early else Outcome.FAILED
            for choice in event.get("choices") or ():
                if _has_content(choice):
                    record.output(clock())
                if choice.get("finish_reason") in ("abort", "error"):
                    return _failed(record, "aborted")
                finished = finished or bool(choice.get("finish_reason"))
            if usage := event.get("usage"):
                _note_usage(record, usage)
            if record.output_tokens > request.output_tokens and not request.forced:
                return Outcome.COMPLETED  # A real model talks on past the planned answer.
    except (ValueError, AttributeError, TypeError):
        return _failed(record, "bad_event")
    if record.first_output_s is None:
        return _failed(record, "no_output")
    return Outcome.COMPLETED if finished else _failed(record, "cut_short")


def _has_content(choice: dict[str, Any]) -> bool:
    delta = choice.get("delta") or {}
    return bool(choice.get("text")) or any(map(delta.get, _CONTENT_FIELDS))


def _note_usage(record: Record, usage: dict[str, Any]) -> None:
    """Take the server's counts, since one event can carry several tokens."""
    record.output_tokens = int(usage.get("completion_tokens") or record.output_tokens)
    record.counted_prompt_tokens = int(usage.get("prompt_tokens") or 0) or None
    cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    record.cached_tokens = None if cached_tokens is None else int(cached_tokens)


def _failed(record: Record, reason: str) -> Outcome:
    record.reason = reason
    return Outcome.FAILED
