"""Admission with no loop: a test hands in events and the time, and reads the tickets."""

from itertools import count

from gateway.ledger.memory import MemoryLedger
from policies.admission import Admission
from policies.prefix import fingerprint
from policies.principal import ANONYMOUS
from policies.refusal import Refused
from policies.replica import Facts
from policies.rules import Rules
from policies.ticket import Demand, Outcome, Ticket, Usage


def demand(prompt=100, limit=100, model="m", text=b"", streamed=True, **more):
    prefix = {"prefix": fingerprint(text), "prefix_bytes": len(text)}
    return Demand(model, limit, streamed, counted_tokens=prompt, **prefix, **more)


class Desk:
    def __init__(self, rules=None, replicas="a", **facts):
        self.ledger = MemoryLedger()
        self.admission = Admission(rules or Rules(), self.ledger)
        self.replicas = self.admission.fleet.replicas
        self.now = 0.0
        self.seated = []  # In order of admission.
        self._ids = count()
        for name in replicas:
            self.update(name, **facts)

    def update(self, name, ease_in=False, models=("m",), healthy=True, **facts):
        self.admission.fleet.update(name, Facts(models, healthy, **facts), self.now, ease_in)
        self.admission.lobby.recall_unplaced()
        self.decide()

    def send(self, principal=ANONYMOUS, only_replica=None, **size):
        number, service_class = str(next(self._ids)), principal.service_class
        ticket = Ticket(number, principal, demand(**size), service_class, only_replica)
        self._arrive(ticket)
        return ticket

    def _arrive(self, ticket):
        try:
            self.admission.arrive(ticket, self.now)
        except Refused as refusal:
            ticket.refusal = refusal
        self.decide(ticket)

    def expire(self, ticket):
        self.now = ticket.deadline
        self.admission.lobby.review(ticket, self.now)
        self.decide()

    def stream(self, ticket, tokens):
        ticket.generated_tokens += tokens
        ticket.last_token_at = self.now
        if ticket.first_token_at is None:
            self.admission.first_token(ticket, self.now)
        self.decide()

    def finish(self, ticket, output=None, outcome=Outcome.COMPLETED, prompt=None):
        output = ticket.demand.max_new_tokens if output is None else output
        prompt = prompt or ticket.prompt_tokens
        usage = Usage(prompt, output) if outcome is Outcome.COMPLETED else None
        self.admission.finish(ticket, outcome, usage, self.now)
        self.decide()

    def observe(self, name, reading):
        self.admission.observe(name, reading, self.now)
        self.decide()

    def serve(self, requests):
        """Finish so many in the order that they are seated, and return whose they were."""
        served = []
        for _ in range(requests):
            served.append(self.running[0])
            self.finish(served[-1])
        return [ticket.principal.name for ticket in served]

    @property
    def running(self):
        return [ticket for ticket in self.seated if ticket.outcome is None]

    def decide(self, *arrived):
        for ticket in [*self.admission.lobby.decide(self.now), *arrived]:
            if ticket.refusal:
                self.admission.finish(ticket, Outcome.REFUSED, None, self.now)
            elif not ticket.model and not ticket.waiting:
                self._arrive(ticket)
            elif ticket.replica and ticket.admitted_at is None:
                ticket.admitted_at = self.now
                self.seated.append(ticket)
