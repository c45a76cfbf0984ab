"""An engine with no clock and no I/O: plan a step, let its time pass, finish it."""

from dataclasses import dataclass
from random import Random

from gateway.simulator.batch import Batch, Step
from gateway.simulator.job import Job
from gateway.simulator.pool import path_of
from gateway.simulator.profile import Profile
from gateway.simulator.schedulers import SCHEDULERS


class PromptTooLong(ValueError):
    """No room is left for even one token of output. A real engine answers 400."""


@dataclass(frozen=True, slots=True)
class Stats:
    """What the engine's /metrics would show."""

    running: int
    waiting: int
    kv_usage: float
    """The share of the pool that jobs hold. Cached blocks that nobody holds are left out."""
    preemptions: int
    prefix_queries: int
    prefix_hits: int
    steps: int
    prompt_tokens: int
    """Of the prompts that have had their first token, cached parts included, as in vLLM."""
    generated_tokens: int
    busy_s: float


class Engine:
    def __init__(self, profile: Profile, seed: int = 0) -> None:
        self.profile = profile
        self.batch = Batch(profile)
        self._scheduler = SCHEDULERS[profile.scheduler](profile, self.batch)
        self._random = Random(seed)
        self._step = Step()
        self._jobs = 0
        self._steps = self._prompt_tokens = self._generated_tokens = 0
        self._busy_s = 0.0

    @property
    def idle(self) -> bool:
        return not (self.batch.running or self.batch.waiting)

    def check(self, job: Job) -> None:
        if job.prompt_tokens >= self.profile.longest_tokens:
            raise PromptTooLong(
                f"This model's maximum context length is {self.profile.longest_tokens} tokens, "
                f"and the prompt has {job.prompt_tokens}."
            )

    def submit(self, job: Job, now: float) -> None:
        self.check(job)
        room = self.profile.longest_tokens - job.prompt_tokens
        job.limit = min(job.max_tokens or room, room)
        job.stop_at = job.limit if job.ignore_eos else max(1, min(job.output_tokens, job.limit))
        self._jobs += 1
        own_text = (("job", self._jobs), self.profile.longest_tokens)
        job.path = path_of([*job.prefix, own_text], self.profile.block_tokens)
        job.queued_at = now
        self._scheduler.enqueue(job)

    def abort(self, job: Job) -> None:
        """Drop a job wherever it is. Harmless if it has ended."""
        if job.done:
            return
        job.done = True
        for place in (self.batch.running, self.batch.waiting):
            if job in place:
                place.remove(job)
                self.batch.release(job)

    def start_step(self) -> float:
        """Return the seconds after which `finish_step` is due."""
        self._step = self._scheduler.plan()
        seconds = self._step.seconds(self.profile.cost)
        if self.profile.jitter:
            seconds *= self._random.lognormvariate(0, self.profile.jitter)
        self._busy_s += seconds
        return seconds

    def finish_step(self) -> None:
        sampled = self._step.decoders
        for job in self._step.chunks:
            if not job.uncomputed:
                job.decoding = True
                sampled.append(job)
                self._prompt_tokens += 0 if job.generated else job.prompt_tokens
        self._steps += 1
        self._generated_tokens += len(sampled)
        for job in sampled:
            if job.done:
                continue
            job.generated += 1
            if job.on_token:
                job.on_token()
            if job.generated == job.stop_at and not job.done:
                self.abort(job)
                if job.on_finish:
                    job.on_finish()

    def reset_cache(self) -> bool:
        """Empty the prefix cache. Like a real engine, refuse while there is work."""
        if self.idle:
            self.batch.pool.forget()
        return self.idle

    def stats(self) -> Stats:
        batch = self.batch
        return Stats(
            running=len(batch.running),
            waiting=len(batch.waiting),
            kv_usage=1 - batch.pool.free_blocks / batch.pool.blocks,
            preemptions=batch.preemptions,
            prefix_queries=batch.prefix_queries,
            prefix_hits=batch.prefix_hits,
            steps=self._steps,
            prompt_tokens=self._prompt_tokens,
            generated_tokens=self._generated_tokens,
            busy_s=self._busy_s,
        )
