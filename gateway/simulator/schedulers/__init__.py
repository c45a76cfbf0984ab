"""The part of an engine that varies: who is in the next step."""

from collections.abc import Callable
from typing import Protocol

from gateway.simulator.batch import Batch, Step
from gateway.simulator.job import Job
from gateway.simulator.profile import Profile
from gateway.simulator.schedulers.gmlx import Gmlx
from gateway.simulator.schedulers.sglang import Sglang
from gateway.simulator.schedulers.vllm import Vllm


class Scheduler(Protocol):
    def enqueue(self, job: Job) -> None: ...

    def plan(self) -> Step:
        """Choose the next step and take its memory. Called only while there are jobs."""


SCHEDULERS: dict[str, Callable[[Profile, Batch], Scheduler]] = {
    "vllm": Vllm,
    "sglang": Sglang,
    "gmlx": Gmlx,
}
