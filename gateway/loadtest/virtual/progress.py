"""Tells a gate of its streams' events: the first at once, the rest when it is about to decide."""

from collections.abc import Callable, Mapping
from functools import partial

from gateway.gate import Gate
from gateway.loadtest.virtual.simulated_answer import SimulatedAnswer
from gateway.simulator.driver import Driver
from policies.ticket import Ticket


def follow(gate: Gate, replicas: Mapping[str, Driver]) -> dict[str, "Progress"]:
    """Have a gate catch up with the streams on these replicas before it decides."""
    progress = {name: Progress(gate, replica) for name, replica in replicas.items()}

    def catch_up() -> None:
        for each in progress.values():
            each.catch_up()

    gate.before_deciding = catch_up
    return progress


class Progress:
    """For the streams that one gate has on one replica.

    A plain stream that decodes has an event in every step, so all such get the same news.
    """

    def __init__(self, gate: Gate, driver: Driver) -> None:
        self._gate, self._driver = gate, driver
        self._answers: dict[Ticket, SimulatedAnswer] = {}
        self._told_tokens: dict[Ticket, int] = {}
        self._in_lockstep: dict[Ticket, int] = {}
        """The tokens told of each such stream, less `_told_decode_steps`."""
        self._told_steps = self._told_decode_steps = self._preemptions = 0

    def open(self, ticket: Ticket, answer: SimulatedAnswer) -> None:
        if answer.events:
            answer.at_token(answer.events[0], partial(self._first_event, ticket, answer))

    def close(self, ticket: Ticket, answer: SimulatedAnswer) -> None:
        told_events = 0
        if self._answers.pop(ticket, None):
            self._leave_lockstep(ticket)
            told_events = answer.events.index(self._told_tokens.pop(ticket)) + 1
        if untold := answer.event_times()[told_events:]:
            self._gate.progress(ticket, len(untold), untold[-1])

    def report(self, event: Callable[[], object]) -> None:
        """Give the gate a stream's start or end. If nobody waits, it reads no other replica."""
        gate, with_all = self._gate, self._gate.before_deciding
        if not gate.admission.scheduler.size:
            gate.before_deciding = self.catch_up
        event()
        gate.before_deciding = with_all

    def catch_up(self) -> None:
        if not self._answers or (engine := self._driver.engine).steps == self._told_steps:
            return
        self._told_steps, batch = engine.steps, engine.batch
        if batch.preemptions != self._preemptions:
            self._preemptions = batch.preemptions
            for ticket in list(self._in_lockstep):
                self._leave_lockstep(ticket)
        if steps := batch.decoders.finished_steps - self._told_decode_steps:
            self._told_decode_steps += steps
            progress, now = self._gate.admission.progress, batch.decoders.finished_at
            for ticket in self._in_lockstep:
                progress(ticket, steps, now)
        for ticket, told_tokens in list(self._told_tokens.items()):
            self._tell(ticket, told_tokens)

    def _first_event(self, ticket: Ticket, answer: SimulatedAnswer) -> None:
        self._answers[ticket], self._told_tokens[ticket] = answer, answer.events[0]
        self.report(partial(self._gate.progress, ticket, 1, answer.job.time_of(answer.events[0])))

    def _tell(self, ticket: Ticket, told_tokens: int) -> None:
        answer = self._answers[ticket]
        job, events = answer.job, answer.events
        if untold := (min(job.generated, events[-1]) - told_tokens) // events.step:
            told_tokens = self._told_tokens[ticket] = told_tokens + untold * events.step
            self._gate.progress(ticket, untold, job.time_of(told_tokens))
        if job.decoding and events.step == 1 and events.stop > job.stop_at:
            self._in_lockstep[ticket] = self._told_tokens.pop(ticket) - self._told_decode_steps

    def _leave_lockstep(self, ticket: Ticket) -> None:
        if ticket in self._in_lockstep:
            self._told_tokens[ticket] = self._in_lockstep.pop(ticket) + self._told_decode_steps
