"""Reads the load of live engines from their /metrics."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from gateway.loadtest.records import EngineLoad
from policies.replica import Reading

_TIMEOUT = aiohttp.ClientTimeout(total=2)


class EngineMetrics:
    def __init__(
        self, session: aiohttp.ClientSession, urls: Sequence[str], headers: Mapping[str, str]
    ) -> None:
        self._session = session
        self._urls = urls
        self._headers = headers
        self._retraction_totals: dict[str, int] = {}
        self._retractions: int | None = None

    async def silent_urls(self) -> list[str]:
        """Take the reading that retractions count from, and give up on URLs that have none."""
        readings = await asyncio.gather(*map(self._read, self._urls))
        silent = [url for url, each in zip(self._urls, readings, strict=True) if each is None]
        self._urls = [url for url in self._urls if url not in silent]
        return silent

    async def read(self) -> EngineLoad | None:
        """Return the load of all the engines, or None if any of them did not answer."""
        readings = [each for each in await asyncio.gather(*map(self._read, self._urls)) if each]
        if not readings or len(readings) < len(self._urls):
            return None
        usages = _known(each.kv_used_share for each in readings)
        waiting = _known(each.waiting for each in readings)
        return EngineLoad(
            running=sum(_known(each.running for each in readings)),
            waiting=sum(waiting) if waiting else None,
            kv_usage=fmean(usages) if usages else None,
            retractions=self._retractions,
        )

    async def _read(self, url: str) -> Reading | None:
        try:
            async with self._session.get(
                f"{url}/metrics", headers=self._headers, timeout=_TIMEOUT, allow_redirects=False
            ) as response:
                reading = _reading(await response.text("utf-8"))
        except (aiohttp.ClientError, TimeoutError, ValueError):
            return None
        if (total := reading.retractions_total) is not None:
            before = self._retraction_totals.get(url, total)
            self._retraction_totals[url] = total
            restarted = total < before
            self._retractions = (self._retractions or 0) + (total if restarted else total - before)
        return None if reading.running is None else reading


def _known(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def _reading(text: str) -> Reading:
    values = {s.name: s.value for f in text_string_to_metric_families(text) for s in f.samples}

    def first(*names: str) -> float | None:
        return next((values[name] for name in names if name in values), None)

    def count(*names: str) -> int | None:
        return None if (value := first(*names)) is None else int(value)

    retractions = count("vllm:num_preemptions_total", "sglang:num_retracted_requests_total")
    return Reading(
        running=count(
            "vllm:num_requests_running", "sglang:num_running_reqs", "llamacpp:requests_processing"
        ),
        waiting=count(
            "vllm:num_requests_waiting", "sglang:num_queue_reqs", "llamacpp:requests_deferred"
        ),
        kv_used_share=first("vllm:kv_cache_usage_perc", "sglang:token_usage"),
        # SGLang's counter is absent until the first retraction.
        retractions_total=retractions or 0 if "sglang:token_usage" in values else retractions,
    )
