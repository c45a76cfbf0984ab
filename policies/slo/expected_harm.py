"""Admission by expected harm: it follows each replica's batch and each model's load."""

import math
from bisect import insort
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter

from policies.claims import Counters
from policies.limit import Limit
from policies.model import Model
from policies.placement import Offer
from policies.replica import Replica
from policies.slo import Slo, tuning
from policies.slo.batch import Batch
from policies.slo.case import Case
from policies.slo.load import Load
from policies.slo.peers import Peers
from policies.slo.trial import try_on
from policies.ticket import Ticket, Tier


class ExpectedHarm(Slo):
    """Requests that arrived before it was switched on have no case, and pass as without it."""

    def __init__(self, counters: Counters) -> None:
        self.batches: dict[Replica, Batch] = {}
        self._counters = counters
        self._cases: dict[Ticket, Case] = {}
        self._loads: dict[Model, Load] = {}
        self._peers: dict[Replica, Peers] = {}
        self._by_counter: dict[str, Replica] = {}

    def arrive(self, ticket: Ticket, model: Model, now: float) -> None:
        if (load := self._loads.get(model)) is None:
            load = self._loads[model] = Load(model, self._counters)
        case = self._cases[ticket] = Case.of(ticket, model, load)
        if not ticket.request.is_batch:
            load.prices.note(ticket.request.principal, case.shape, now)
        load.weigh(self.batches, now)

    def place(self, ticket: Ticket, model: Model, now: float) -> tuple[Tier, int]:
        case = self._cases.get(ticket)
        return case.place(now) if case and model.by_goodput else (Tier.FIRST, 0)

    def review_at(self, ticket: Ticket, now: float) -> float:
        return case.review_at(now) if (case := self._cases.get(ticket)) else math.inf

    def retry_in_s(self, ticket: Ticket) -> float:
        if (case := self._cases.get(ticket)) is None:
            return math.inf
        return min(case.shape.tpot_s, case.moment_s, (ticket.targets.itl_s or math.inf) / 10)

    def is_hopeless(self, ticket: Ticket, now: float) -> bool:
        return case.is_hopeless(now) if (case := self._cases.get(ticket)) else False

    def choose(self, ticket: Ticket, offers: Sequence[Offer], now: float) -> Iterable[Offer]:
        case = self._cases.get(ticket)
        return self._cheapest_first(case, offers, now) if case and offers else offers

    def start(self, ticket: Ticket, replica: Replica, now: float) -> None:
        if case := self._cases.get(ticket):
            if not (case.has_started or ticket.request.is_batch):
                case.load.floor.count(ticket.size.prompt_tokens, case.is_owed, answered=True)
            case.has_started = True
            self._batch(replica).start(ticket, case.shape, now)
            peers = self._peers[replica]
            peers.prefilled_tokens += ticket.size.prompt_tokens - ticket.expected_cached_tokens
            peers.tell(now)

    def first_token(self, ticket: Ticket, replica: Replica, now: float) -> None:
        if (batch := self.batches.get(replica)) and ticket in batch.streams:
            batch.first_token(ticket, now)

    def stop(self, ticket: Ticket, replica: Replica, output_tokens: int | None, now: float) -> None:
        if (batch := self.batches.get(replica)) and ticket in batch.streams:
            batch.end(ticket, output_tokens, now)
            self._peers[replica].tell(now)

    def finish(self, ticket: Ticket) -> None:
        case = self._cases.pop(ticket, None)
        if case and not (case.has_started or ticket.request.is_batch):
            load = case.load
            load.floor.count(ticket.size.prompt_tokens, case.is_owed, answered=False)
            load.is_shedding |= ticket.refusal is not None and load.share > 1

    def observe(self, replica: Replica, models: Iterable[Model], now: float) -> None:
        self._batch(replica).refresh(now)
        self._peers[replica].tell(now)
        for load in filter(None, map(self._loads.get, models)):
            load.weigh(self.batches, now)

    def counters_changed(self, counters: Iterable[str] | None, now: float) -> None:
        names = self._by_counter if counters is None else counters
        for replica in dict.fromkeys(filter(None, map(self._by_counter.get, names))):
            peers = self._peers[replica]
            has_prompt = peers.hear(replica.in_flight - len(replica.running), now)
            if self.batches[replica].refresh(now) or has_prompt:
                peers.tell(now)

    def remove(self, replica: Replica) -> None:
        if self.batches.pop(replica, None):
            self._peers.pop(replica).withdraw()
            self._by_counter = {k: v for k, v in self._by_counter.items() if v is not replica}

    def _cheapest_first(self, case: Case, offers: Sequence[Offer], now: float) -> Iterator[Offer]:
        """An offer is tried only while placement's dislike of it leaves it a chance to win."""
        standing, case.last_moment_at = case.standing(now), now
        for offer in offers:
            self._batch(offer.replica).refresh(now)
            offer.replica.obstacle = Limit.NONE
        costed: list[tuple[float, Offer]] = []
        for offer in offers:
            replica, dislike = offer.replica, tuning.PLACEMENT * offer.score / offers[0].score
            while costed and costed[0][0] <= dislike:
                yield costed.pop(0)[1]
            cost = try_on(case, standing, offer, self.batches[replica], self._peers[replica], now)
            if isinstance(cost, Limit):
                replica.obstacle = cost
            else:
                # On a replica that is kept to another target, the tighter of the two may miss.
                kept = case.load.kept.get(replica)
                cost += kept is not None and kept.tpot_s != case.shape.class_tpot_s
                insort(costed, (cost + dislike, offer), key=itemgetter(0))
        for _, offer in costed:
            yield offer

    def _batch(self, replica: Replica) -> Batch:
        if (batch := self.batches.get(replica)) is None:
            batch = self.batches[replica] = Batch(replica)
            peers = self._peers[replica] = Peers(replica.name, self._counters, batch)
            self._by_counter |= dict.fromkeys([*peers.counters, replica.slot_counter], replica)
        return batch
