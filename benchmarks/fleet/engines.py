"""The soak's replicas. They can be made to ail, and they check each limit where it counts."""

import asyncio
import time
from collections import Counter, defaultdict

from aiohttp import web

from tests.support.replica import DONE, MockReplica, event, token, usage_event

KNEE, MAX_CONCURRENT, REQUESTS_PER_MINUTE = 6, 3, 120
_SLOW_PROBE_S = 3


class Limits:
    def __init__(self):
        self.allowance = 0  # In thirds of a limit: the shares of gateways that are apart.
        self.passed = Counter()
        self.passed_while_apart = 0
        self.begun = set()
        self._open = defaultdict(set)

    def begin(self, replica, name, principal):
        limits = {replica: KNEE} | ({principal: MAX_CONCURRENT} if principal == "narrow" else {})
        self.begun.add(name)
        for counter, limit in limits.items():
            self._open[counter].add((replica, name))
            # A closed connection and the request that takes its place may be read in either order.
            asyncio.get_running_loop().call_later(
                0.01, self._check, counter, limit, set(self._open[counter])
            )

    def end(self, replica, name, principal):
        for counter in replica, principal:
            self._open[counter].discard((replica, name))

    def _check(self, counter, limit, then_open):
        together = len(then_open & self._open[counter])
        if together > limit:
            print(f"{time.strftime('%X')} {counter}: {together} of {limit}", flush=True)
            if together > limit + self.allowance * limit // 3:
                self.passed[counter] += 1
            else:
                self.passed_while_apart += 1


class Engine(MockReplica):
    """It reports its load as vLLM does. `ailment` is None, or one that `_generate` knows."""

    def __init__(self, limits):
        super().__init__(self._generate, owner="vllm")
        self.ailment = None
        self._limits = limits
        self._steps = 0

    async def _handle(self, request):
        if request.method == "POST":
            return await super()._handle(request)
        if self.ailment == "slow probes":
            await asyncio.sleep(_SLOW_PROBE_S)
        if request.path == "/health":
            return web.Response()
        if request.path != "/metrics":
            return await super()._handle(request)
        figures = {
            "num_requests_running": self.open,
            "num_requests_waiting": 0,
            "iteration_tokens_total_count": self._steps,
            "generation_tokens_total": self._steps,
        }
        return web.Response(text="".join(f"vllm:{k} {v}\n" for k, v in figures.items()))

    async def _generate(self, received):
        body = received.json
        words = body["messages"][0]["content"].split() if "messages" in body else []
        is_canary = len(words) != 2  # The gateway's own, which is outside every limit.
        if not is_canary:
            self._limits.begin(self.name, *words)
        try:
            response = await received.stream()
            for _ in range(body.get("max_tokens", 1)):
                await asyncio.sleep(0.05)
                while self.ailment == "hang":
                    await asyncio.sleep(0.1)
                if self.ailment == "errors inside 200":
                    error = {"message": "The engine failed.", "code": 500}
                    await response.write(event({"error": error}) + DONE)
                    return response
                self._steps += 1
                await response.write(token())
            await response.write(token("", "stop") + usage_event(7, body["max_tokens"]) + DONE)
            return response
        finally:
            if not is_canary:
                self._limits.end(self.name, *words)
