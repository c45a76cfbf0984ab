"""vLLM: decodes and prompt chunks share each step, and nothing is reserved for output."""

from dataclasses import dataclass

from gateway.simulator.batch import Batch, Step
from gateway.simulator.job import Job
from gateway.simulator.profile import Profile


@dataclass(slots=True)
class Vllm:
    profile: Profile
    batch: Batch

    def enqueue(self, job: Job) -> None:
        self.batch.waiting.append(job)
        if self.profile.pin_waiting:
            self.batch.hold_prefix(job, self.batch.match(job)[0])

    def plan(self) -> Step:
        step = Step()
        preemptions = self.batch.preemptions
        self._advance_running(step)
        if self.batch.waiting and self.batch.preemptions == preemptions:
            self._admit_waiting(step)
        return step

    def _advance_running(self, step: Step) -> None:
        batch, decoders = self.batch, step.decoders
        block_tokens = batch.block_tokens
        held_tokens = 0
        # Preemption shortens the list only from its end, which the loop has yet to reach.
        for job in batch.running:
            if job.decoding:
                if not job.computed % block_tokens:
                    if not self._make_room(job, 1):
                        break
                    batch.pool.allocate(1)
                job.computed += 1
                held_tokens += job.computed
                decoders.append(job)
            else:
                tokens = min(job.uncomputed, self._budget(step))
                if self._make_room(job, batch.growth(job, tokens)):
                    batch.prefill(job, tokens, step)
        step.held_tokens = held_tokens

    def _admit_waiting(self, step: Step) -> None:
        batch = self.batch
        while batch.waiting and len(batch.running) < self.profile.max_sequences:
            if (budget := self._budget(step)) <= 0:
                return
            hit_blocks, needed_blocks = batch.match(batch.waiting[0])
            if needed_blocks <= batch.pool.free_blocks:
                job = batch.admit(hit_blocks)
                batch.prefill(job, min(job.uncomputed, budget), step)
            elif batch.running or not self._unpin_last():
                return

    def _budget(self, step: Step) -> int:
        return self.profile.step_tokens - len(step.decoders) - step.prefill_tokens

    def _make_room(self, job: Job, blocks: int) -> bool:
        """Preempt the newest jobs until the blocks are free. False if that took the job itself."""
        batch = self.batch
        while batch.pool.free_blocks < blocks:
            if self._unpin_last():
                continue
            victim = batch.running[-1]
            batch.preempt(victim)
            batch.waiting.appendleft(victim)
            if victim is job:
                return False
        return True

    def _unpin_last(self) -> bool:
        """Pins must yield to work that cannot go on without their memory."""
        if self.profile.pin_waiting:
            for job in reversed(self.batch.waiting):
                if job.shared_blocks:
                    self.batch.release(job)
                    return True
        return False
