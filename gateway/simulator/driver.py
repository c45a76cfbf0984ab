"""Steps an engine on the running event loop, whether its clock is real or virtual."""

import asyncio

from gateway.simulator.engine import Engine, Stats
from gateway.simulator.job import Job
from gateway.simulator.profile import Profile

# Steps follow their planned times, so late timers do not add up. After a longer pause the engine
# does not race to make the time good.
_MOST_CATCH_UP_S = 0.05


class Driver:
    def __init__(self, profile: Profile, *, seed: int = 0, speed: float = 1.0) -> None:
        self.profile = profile
        self.engine = Engine(profile, seed)
        self._loop = asyncio.get_running_loop()
        self._speed = speed
        self._stepping = False

    @property
    def speed(self) -> float:
        """A multiple of the profile's speed, from the next step on. Zero stalls the engine."""
        return self._speed

    @speed.setter
    def speed(self, speed: float) -> None:
        self._speed = speed
        self._wake()

    def submit(self, job: Job) -> None:
        """Start a job, or raise `PromptTooLong`. Its callbacks may submit and abort."""
        self.engine.check(job)
        if delay_s := self.profile.request_delay_s:
            self._loop.call_later(delay_s / (self._speed or 1), self._enqueue, job)
        else:
            self._enqueue(job)

    def abort(self, job: Job) -> None:
        self.engine.abort(job)

    async def generate(self, job: Job) -> None:
        """Run a job to its end, in place of `on_finish`. Cancelling aborts it."""
        finished = asyncio.Event()
        job.on_finish = finished.set
        self.submit(job)
        try:
            await finished.wait()
        finally:
            self.abort(job)

    def stats(self) -> Stats:
        return self.engine.stats()

    def _enqueue(self, job: Job) -> None:
        if not job.done:
            self.engine.submit(job, self._loop.time())
            self._wake()

    def _wake(self) -> None:
        if not self._stepping:
            self._start_step(self._loop.time())

    def _start_step(self, now: float) -> None:
        self._stepping = self._speed > 0 and not self.engine.idle
        if self._stepping:
            due = now + self.engine.start_step() / self._speed
            self._loop.call_at(due, self._finish_step, due)

    def _finish_step(self, due: float) -> None:
        try:
            self.engine.finish_step()
        finally:
            self._start_step(max(due, self._loop.time() - _MOST_CATCH_UP_S))
