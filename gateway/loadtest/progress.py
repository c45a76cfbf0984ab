"""Tells a gate of its streams' events: the first at once, the rest when it is about to decide."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

from gateway.gate import Gate
from gateway.loadtest.simulated_answer import SimulatedAnswer
from gateway.simulator.driver import Driver
from gateway.simulator.job import Job
from policies.ticket import Ticket


@dataclass(slots=True)
class _Stream:
    job: Job
    events: range
    told_tokens: int


@dataclass(slots=True)
class _Replica:
    streams: dict[Ticket, _Stream] = field(default_factory=dict)
    told_steps: int = 0


class Progress:
    def __init__(self, gate: Gate, drivers: Iterable[Driver]) -> None:
        self._gate = gate
        self._replicas = {driver: _Replica() for driver in drivers}
        gate.before_deciding = self.catch_up

    def open(self, ticket: Ticket, driver: Driver, answer: SimulatedAnswer) -> None:
        if answer.events:
            answer.at_token(answer.events[0], partial(self._first_event, ticket, driver, answer))

    def close(self, ticket: Ticket, driver: Driver, answer: SimulatedAnswer) -> None:
        stream = self._replicas[driver].streams.pop(ticket, None)
        told_events = stream.events.index(stream.told_tokens) + 1 if stream else 0
        if untold := answer.event_times()[told_events:]:
            self._gate.progress(ticket, len(untold), untold[-1])

    def catch_up(self) -> None:
        progress = self._gate.progress
        for driver, replica in self._replicas.items():
            if not replica.streams or replica.told_steps == (steps := driver.engine.steps):
                continue
            replica.told_steps = steps
            for ticket, stream in replica.streams.items():
                job, events = stream.job, stream.events
                tokens = job.generated
                if tokens >= events.stop:
                    tokens = events[-1]
                if untold := (tokens - stream.told_tokens) // events.step:
                    stream.told_tokens += untold * events.step
                    progress(ticket, untold, job.time_of(stream.told_tokens))

    def _first_event(self, ticket: Ticket, driver: Driver, answer: SimulatedAnswer) -> None:
        job, events = answer.job, answer.events
        self._replicas[driver].streams[ticket] = _Stream(job, events, events[0])
        self._gate.progress(ticket, 1, job.time_of(events[0]))
