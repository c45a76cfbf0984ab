"""Admission by expected harm: it follows each replica's batch and each model's load."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import itemgetter

from policies.claims import Counters
from policies.lifecycle import Outcome
from policies.limit import Limit
from policies.model import Model
from policies.placement import Offer
from policies.principal import ServiceClass
from policies.replica import Replica
from policies.slo import Slo, tuning
from policies.slo.batch import Batch
from policies.slo.decision import Plea
from policies.slo.load import Load
from policies.slo.peers import Peers
from policies.slo.shape import Shape
from policies.ticket import Ticket, Tier


@dataclass(slots=True)
class _Case:
    """A request, from its arrival to its end."""

    shape: Shape
    load: Load
    is_owed: bool  # It pays no price, and is never turned away early.
    is_batch: bool
    due_at: float
    late_at: float  # From then on, no replica would give its first token in time.
    last_moment_at: float = 0.0
    has_started: bool = False


class ExpectedHarm(Slo):
    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._cases: dict[Ticket, _Case] = {}
        self._loads: dict[Model, Load] = {}
        self.batches: dict[Replica, Batch] = {}
        self._peers: dict[Replica, Peers] = {}
        self._by_counter: dict[str, Replica] = {}

    def arrive(self, ticket: Ticket, model: Model, now: float) -> None:
        if (load := self._loads.get(model)) is None:
            load = self._loads[model] = Load(model, self._counters)
        ttft_s = ticket.targets.ttft_s or (ticket.deadline - ticket.arrived_at) / 2
        tpot_s = ticket.targets.tpot_s or math.inf
        cached_tokens = model.placement.best_cached_tokens(ticket)
        late_at = due_at = ticket.arrived_at + tuning.FIRST_TOKEN_SETPOINT * ttft_s
        if load.fastest:
            meter = load.fastest[1].meter
            costs = meter.token_costs
            idle_s = costs.steps + costs.own_step_s(1, ticket.size.prompt_tokens)
            if idle_s > tpot_s:  # Holding to it would leave each replica serving one request.
                tpot_s = 2 * idle_s
            prefill_s = costs.prefill_s(ticket.size.prompt_tokens - cached_tokens, cached_tokens)
            late_at -= meter.delay_s + prefill_s + 1.5 * idle_s
        shape = Shape(
            ticket.size.prompt_tokens,
            cached_tokens,
            ticket.size.sequences,
            ticket.size.lengths,
            ttft_s,
            tpot_s,
        )
        is_batch = ticket.request.service_class is ServiceClass.BATCH
        is_owed = not is_batch and (
            not model.by_goodput or load.floor.is_owed(ticket.size.prompt_tokens)
        )
        self._cases[ticket] = _Case(shape, load, is_owed, is_batch, due_at, late_at)
        if not is_batch:
            load.prices.note(ticket.request.principal, shape, now)
            load.new_arrivals += 1
        load.weigh(self.batches, now)

    def standing(self, ticket: Ticket, model: Model, now: float) -> tuple[Tier, int]:
        if not model.by_goodput or (case := self._cases.get(ticket)) is None:
            return Tier.FIRST, 0
        if case.is_batch:
            return Tier.BATCH, 0
        if case.is_owed:
            return Tier.FIRST if ticket.is_aged(now) else Tier.OWED, 0
        if now >= case.late_at:
            return Tier.LATE, 0
        return Tier.TIMELY, ticket.cost or round(1e6 * case.load.work_s(case.shape))

    def review_at(self, ticket: Ticket, now: float) -> float:
        if (case := self._cases.get(ticket)) is None or case.is_batch:
            return math.inf
        moment_s = tuning.LAST_MOMENT * case.shape.ttft_s
        if now >= case.late_at:
            return now + max(moment_s, (now - case.late_at) / 4)
        return min(case.late_at, now + max(moment_s / 2, (case.last_moment_at - now) / 2))

    def retry_in_s(self, ticket: Ticket) -> float:
        if (case := self._cases.get(ticket)) is None:
            return math.inf
        wait_s = min(case.shape.tpot_s, tuning.LAST_MOMENT * case.shape.ttft_s)
        return min(wait_s, (ticket.targets.itl_s or math.inf) / 10)

    def is_hopeless(self, ticket: Ticket, now: float) -> bool:
        if (
            (case := self._cases.get(ticket)) is None
            or now < case.late_at
            or not case.load.is_shedding
        ):
            return False
        plea, past_share = _plea(ticket, case, now), case.load.prices.past_share
        if plea.is_owed or plea.is_batch:
            return False
        return plea.price >= 1 or ticket.request.principal.name in past_share

    def choose(self, ticket: Ticket, offers: Sequence[Offer], now: float) -> Iterable[Offer]:
        if (case := self._cases.get(ticket)) is None or not offers:
            return offers
        plea = _plea(ticket, case, now)
        most_cached = max([offer.cached_tokens for offer in offers])
        case.last_moment_at = now
        costed = []
        for offer in offers:
            cost, obstacle = self._cost(ticket, case, plea, offer, most_cached, now)
            offer.replica.obstacle = obstacle
            if obstacle is Limit.NONE:
                costed.append((cost + tuning.PLACEMENT * offer.score / offers[0].score, offer))
        return [offer for _, offer in sorted(costed, key=itemgetter(0))]

    def start(self, ticket: Ticket, replica: Replica, now: float) -> None:
        if case := self._cases.get(ticket):
            if not (case.has_started or case.is_batch):
                case.load.floor.count(ticket.size.prompt_tokens, case.is_owed, answered=True)
            case.has_started = True
            self._batch(replica).start(ticket, case.shape, not case.is_batch, now)
            if peers := self._peers.get(replica):
                peers.prefilled_tokens += ticket.size.prompt_tokens - ticket.expected_cached_tokens
                peers.tell(now)

    def first_token(self, ticket: Ticket, replica: Replica, now: float) -> None:
        if (batch := self.batches.get(replica)) and ticket in batch.streams:
            batch.first_token(ticket, self._cases[ticket].shape.ttft_s, now)

    def stop(self, ticket: Ticket, replica: Replica, output_tokens: int | None, now: float) -> None:
        if (batch := self.batches.get(replica)) and ticket in batch.streams:
            batch.end(ticket, output_tokens, now)
            if peers := self._peers.get(replica):
                peers.tell(now)

    def finish(self, ticket: Ticket) -> None:
        if (case := self._cases.pop(ticket, None)) and not (case.is_batch or case.has_started):
            case.load.floor.count(ticket.size.prompt_tokens, case.is_owed, answered=False)
            case.load.is_shedding |= ticket.outcome is Outcome.REFUSED and case.load.share > 1

    def observe(self, replica: Replica, models: Iterable[Model], now: float) -> None:
        batch = self._batch(replica)
        batch.refresh(now)
        if peers := self._peers.get(replica):
            peers.tell(now)
        for model in models:
            if load := self._loads.get(model):
                load.weigh(self.batches, now)

    def counters_changed(self, counters: Iterable[str] | None, now: float) -> None:
        names = self._by_counter if counters is None else counters
        for replica in {self._by_counter[name]: None for name in names if name in self._by_counter}:
            peers = self._peers[replica]
            has_prompt = peers.hear(replica.in_flight - len(replica.running), now)
            if self.batches[replica].refresh(now) or has_prompt:
                peers.tell(now)

    def remove(self, replica: Replica) -> None:
        self.batches.pop(replica, None)
        if peers := self._peers.pop(replica, None):
            self._counters.release(peers.counters[0])
            self._by_counter = {k: v for k, v in self._by_counter.items() if v is not replica}

    def _batch(self, replica: Replica) -> Batch:
        if (batch := self.batches.get(replica)) is None:
            batch = self.batches[replica] = Batch(replica)
            if self._counters.is_shared:
                peers = self._peers[replica] = Peers(replica.name, self._counters, batch)
                self._by_counter |= dict.fromkeys([*peers.counters, replica.slot_counter], replica)
        return batch

    def _cost(
        self, ticket: Ticket, case: _Case, plea: Plea, offer: Offer, most_cached: int, now: float
    ) -> tuple[float, Limit]:
        """Return the misses that it would cause on a replica, and what forbids it there."""
        replica, shape = offer.replica, case.shape
        batch = self._batch(replica)
        batch.refresh(now)
        if not batch.is_known:
            has_room = replica.info.knee or replica.in_flight < batch.cold_room(shape.ttft_s, now)
            return 0.0, Limit.NONE if has_room else Limit.FIRST_TOKEN
        meter, costs = batch.meter, batch.meter.token_costs
        prefill_s = costs.prefill_s(
            ticket.size.prompt_tokens - offer.cached_tokens, offer.cached_tokens
        )
        slower_s = costs.own_step_s(ticket.size.sequences, ticket.size.prompt_tokens)
        keeps_pace = batch.token_s + slower_s < shape.tpot_s
        spare_s = case.due_at - now - batch.first_token_s(prefill_s, now) - meter.margin_s
        moment_s = tuning.LAST_MOMENT * shape.ttft_s
        if not replica.in_flight and (keeps_pace or spare_s < moment_s):
            return float(not keeps_pace or spare_s < 0), Limit.NONE
        if not keeps_pace:
            return 0.0, Limit.TIME_PER_TOKEN
        usable_tokens = batch.usable_tokens(ticket)
        new_tokens = ticket.size.prompt_tokens - offer.cached_tokens
        if replica.info.reserves_output and batch.pool_tokens + new_tokens > usable_tokens:
            return 0.0, Limit.KV_POOL
        itl_s = ticket.targets.itl_s
        if itl_s and plea.waited < 0.5 and batch.would_pass_gap(prefill_s, itl_s, now):
            return 0.0, Limit.PACING
        if plea.is_batch and meter.prefills.backlog_s(now) > moment_s:
            return 0.0, Limit.FIRST_TOKEN
        if not (plea.is_batch or plea.is_late):
            case.last_moment_at = max(case.last_moment_at, now + spare_s - moment_s)
            # Reading a cached prompt anew is worth it after waiting as long as that takes.
            again_s = (most_cached - offer.cached_tokens) * costs.prefill_tokens
            if spare_s < 0 or (spare_s > moment_s and now - ticket.arrived_at < again_s):
                return 0.0, Limit.FIRST_TOKEN

        fullness = max(
            batch.fullness(shape.tpot_s),
            batch.pool_tokens / usable_tokens,
            replica.in_flight / (replica.slots or math.inf),
        )
        if (most := plea.most_harm(fullness, spare_s <= moment_s)) < 0:
            return 0.0, Limit.FAIR_SHARE if plea.yields_to else Limit.TIME_PER_TOKEN
        past_share = case.load.prices.past_share
        unit = (
            tuning.YIELDING_WORTH
            if plea.is_batch or ticket.request.principal.name in past_share
            else 1
        )
        harm = peers.harm(prefill_s) if (peers := self._peers.get(replica)) else 0.0
        harm += batch.harm(prefill_s, slower_s, (most - harm) * unit, now, past_share) / unit
        return plea.displaced(fullness) + harm, Limit.NONE if harm <= most else Limit.TIME_PER_TOKEN


def _plea(ticket: Ticket, case: _Case, now: float) -> Plea:
    load = case.load
    if case.is_batch:
        return Plea(load.share, yields_to=load.share, is_batch=True)
    price = yields_to = 0.0
    if load.share >= tuning.PRICED_FROM:
        price = load.prices.price(ticket.request.principal, load.work_s(case.shape))
        if ticket.request.principal.name in load.prices.past_share and not ticket.is_aged(now):
            yields_to = load.prices.modest_share
    waited = (now - ticket.arrived_at) / (ticket.deadline - ticket.arrived_at)
    return Plea(load.share, price, yields_to, waited, case.is_owed, now >= case.late_at)
