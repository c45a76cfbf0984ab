"""The queue, the running jobs and their memory: the moves that every scheduler makes."""

from collections import deque
from dataclasses import dataclass, field

from gateway.simulator.job import Job
from gateway.simulator.pool import Pool
from gateway.simulator.profile import Profile, StepCost


@dataclass(slots=True)
class Step:
    """One forward pass."""

    decoders: list[Job] = field(default_factory=list)
    held_tokens: int = 0
    chunks: list[Job] = field(default_factory=list)
    prefill_tokens: int = 0
    attention_pairs: float = 0.0

    def seconds(self, cost: StepCost) -> float:
        decoders = len(self.decoders)
        return max(
            cost.base_s
            + cost.decoder_s * decoders
            + cost.held_token_s * self.held_tokens
            + cost.prefill_token_s * self.prefill_tokens
            + cost.chunk_s * len(self.chunks)
            + cost.attention_s * self.attention_pairs,
            cost.floor_token_s * (decoders + self.prefill_tokens),
        )


class Batch:
    def __init__(self, profile: Profile) -> None:
        self.block_tokens = profile.block_tokens
        self.pool = Pool(profile.pool_tokens // profile.block_tokens)
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        """In order of admission. Only the last can be partway through its prompt."""
        self.preemptions = 0
        self.prefix_queries = 0
        self.prefix_hits = 0

    @property
    def prefilling(self) -> Job | None:
        """The job that is partway through its prompt."""
        return self.running[-1] if self.running and not self.running[-1].decoding else None

    def blocks(self, tokens: int) -> int:
        return -(-tokens // self.block_tokens)

    def growth(self, job: Job, tokens: int) -> int:
        """Return the blocks that so many more tokens need."""
        return self.blocks(job.computed + tokens) - self.blocks(job.computed)

    def match(self, job: Job) -> tuple[int, int]:
        """Return a waiting job's cached blocks, and the free blocks that its whole prompt needs."""
        hit, idle = self.pool.lookup(job.path, (job.known_tokens - 1) // self.block_tokens)
        return hit, self.blocks(job.known_tokens) - hit + idle

    def hold_prefix(self, job: Job, hit_blocks: int) -> None:
        self.pool.hold(job.path, job.shared_blocks, hit_blocks)
        job.shared_blocks = hit_blocks
        job.computed = hit_blocks * self.block_tokens

    def admit(self, hit_blocks: int) -> Job:
        """Move the head of the queue into the batch."""
        job = self.waiting.popleft()
        self.running.append(job)
        self.hold_prefix(job, hit_blocks)
        self.prefix_queries += job.known_tokens
        self.prefix_hits += job.computed
        if not job.preemptions:
            job.cached_tokens = job.computed
        return job

    def prefill(self, job: Job, tokens: int, step: Step) -> None:
        """Add a chunk to the step. Its blocks can be hit at once, as in vLLM."""
        self.pool.allocate(self.growth(job, tokens))
        step.chunks.append(job)
        step.prefill_tokens += tokens
        step.attention_pairs += tokens * (job.computed + tokens / 2)
        job.computed += tokens
        self._cache(job)

    def decode_fits(self) -> bool:
        return self._decode_growth() <= self.pool.free_blocks

    def decode(self) -> Step:
        """Return a step that only decodes."""
        self.pool.allocate(self._decode_growth())
        step = Step(decoders=[job for job in self.running if job.decoding])
        for job in step.decoders:
            job.computed += 1
            step.held_tokens += job.computed
        return step

    def release(self, job: Job, *, cache_output: bool = True) -> None:
        if cache_output:
            self._cache(job)
        self.pool.free(self.blocks(job.computed) - job.shared_blocks)
        self.pool.release(job.path, job.shared_blocks)
        job.computed = job.shared_blocks = 0
        job.decoding = False

    def preempt(self, job: Job, *, cache_output: bool = True) -> None:
        """Take a job's memory. It keeps its output, and the scheduler queues it again."""
        self.running.remove(job)
        self.release(job, cache_output=cache_output)
        job.preemptions += 1
        self.preemptions += 1

    def _decode_growth(self) -> int:
        block_tokens = self.block_tokens
        return len([1 for job in self.running if not job.computed % block_tokens and job.decoding])

    def _cache(self, job: Job) -> None:
        full_blocks = job.computed // self.block_tokens
        self.pool.free(full_blocks - job.shared_blocks)
        self.pool.hold(job.path, job.shared_blocks, full_blocks)
        job.shared_blocks = full_blocks
