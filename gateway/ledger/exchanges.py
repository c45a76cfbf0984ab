"""A gateway's side of the talk with Redis, without I/O: what to say, and what news means.

One exchange is under way at a time, so under load each carries many requests. Whatever goes
wrong, the cure is the same: a new connection, and a join that states everything afresh.
"""

from gateway.ledger.memory import add
from gateway.ledger.messages import Join, LinkError, Message, News, Snapshot
from gateway.ledger.reminders import Reminders
from gateway.ledger.shared import SharedLedger
from gateway.ledger.shares import Shares
from gateway.ledger.untold import Take
from policies.claims import Denial

_FORGET_EVERY_S = 30.0


class Exchanges:
    def __init__(self, ledger: SharedLedger, gateway: str, lease_ttl_s: float) -> None:
        self.joined = False
        self.asked_at: float | None = None  # While an exchange is under way.
        self._ledger = ledger
        self._id = gateway
        self._ttl_s = lease_ttl_s
        self._sequence = self._answered = 0
        self._asked: list[Take] = []
        self._recorded: dict[str, int] = {}  # Our holds as the others know them.
        self._epoch = ""
        self._reminders = Reminders()
        self._renewal_due = self._leaving = False
        self._joined_at = self._forgot_at = 0.0

    def next_message(self, now: float) -> Message | None:
        ledger, untold = self._ledger, self._ledger.untold
        if self.asked_at is not None or (self.joined and not (self._renewal_due or untold)):
            return None
        join = None if self.joined else self._join(now)
        self._sequence += 1
        self._asked, self.asked_at = list(untold.takes.values()), now
        message = untold.message(self._id, self._sequence, ledger.ranks)
        if join:
            message["join"] = join
        if self._reminders:
            taken = [condition[0] for take in message["takes"] for condition in take]
            message["reminders"] = self._reminders.next([*message["spends"], *taken], now)
        if join or self._renewal_due:
            self._renewal_due = False
            message["renew"] = {
                "ttl_s": 0 if self._leaving and not join else self._ttl_s,
                "longest_lease_s": ledger.lease_times.longest_s(now),
            }
        ledger.round_trips += 1
        return message

    def leave(self) -> None:
        self._leaving = self._renewal_due = True
        self._ledger.touched.set()

    def hear(self, news: News, now: float) -> None:
        ledger, peers = self._ledger, self._ledger.peers
        snapshot = news.get("snapshot")
        if not (snapshot or self.joined):
            return  # The snapshot will include it.
        if news["gateway"] != self._id:
            if "joined" in news:
                self._welcome(news["gateway"], news["joined"], now)
            changed = peers.hear(news, now)
        elif snapshot or "joined" not in news:
            if snapshot:
                self._start_from(snapshot, news["joined"], now)
            changed = self._take_answer(news, now)
        else:
            return  # Our own join, heard a second time.
        for counter, (told, refill_per_s) in news.get("debts", {}).items():
            ledger.set_debt(counter, told, refill_per_s, now)
        for name, raised in news.get("flags", {}).items():
            if name not in ledger.untold.flags:
                (ledger.flags.add if raised else ledger.flags.discard)(name)
        if gone := news.get("gone"):
            changed += peers.remove(gone)
            self.joined = not (self._leaving and self._id in gone)
        if self._renewal_due or ledger.untold:
            ledger.touched.set()
        if not ledger.shares:
            ledger.gateways = len(peers.by_id) + 1
        if snapshot or changed:
            ledger.on_change(None if snapshot else changed)

    def beat(self, now: float) -> None:
        ledger = self._ledger
        self._renewal_due = True
        ledger.touched.set()
        if ledger.degraded and now - self._forgot_at > _FORGET_EVERY_S:
            self._forgot_at = now
            ledger.forget_refilled(now)
        changed = ledger.peers.ignore_silent(now)
        due = [each for each in ledger.shares if not each.handed_over and each.handover_at <= now]
        for shares in due:
            shares.handed_over = True
        if mended := bool(ledger.shares) and self.joined and self._all_are_back(now):
            ledger.shares = []
        if due or mended or changed:
            ledger.on_change(None if due or mended else changed)

    def break_off(self, now: float) -> None:
        """The connection is lost. Others may be cut off too, so keep to a share from now on."""
        ledger, peers = self._ledger, self._ledger.peers
        self.asked_at = None
        self._reminders.unanswered()
        if not self.joined:
            return
        self.joined = False
        holdings = {gateway: peer.held for gateway, peer in peers.by_id.items()}
        lease_s = max([0, *(peer.longest_lease_s for peer in peers.by_id.values() if peer.held)])
        shares = Shares(
            self._id, holdings | {self._id: self._recorded}, now + self._ttl_s + 2 * lease_s
        )
        # Some gateways may still go by the shares of an earlier break, and some by these.
        ledger.shares = [*ledger.shares[:1], shares]
        ledger.gateways = max(len(each.gateways) for each in ledger.shares)
        peers.ignore_silent(float("inf"))
        ledger.judge_again(False, now)
        ledger.on_change(None)

    def degrade(self, now: float) -> None:
        """Stop waiting for Redis."""
        self._ledger.outages += 1
        self._ledger.judge_again(True, now)
        self._ledger.on_change(None)

    def _join(self, now: float) -> Join:
        ledger = self._ledger
        if ledger.degraded:
            ledger.forget_refilled(now)
        ledger.untold.holds = ledger.own_holds()
        ledger.untold.posts = set(ledger.ranks)
        if self._epoch:
            self._reminders.add(ledger.told_debts(now), self._epoch, now)
        return {"answered": self._answered, "epoch": self._epoch, "flags": sorted(ledger.flags)}

    def _welcome(self, gateway: str, epoch: str, now: float) -> None:
        if epoch != self._epoch:
            raise LinkError("Redis has lost its data")
        ledger, known = self._ledger, self._ledger.peers.by_id
        ledger.untold.posts.update(ledger.ranks)
        # A newcomer must know what is owed, in case Redis goes. Two tell it, as one may be dead.
        if gateway not in known and sum(other < self._id for other in known) < 2:
            self._reminders.add(ledger.told_debts(now), epoch, now)
            self._renewal_due = True

    def _start_from(self, snapshot: Snapshot, epoch: str, now: float) -> None:
        ledger = self._ledger
        self.joined, self._joined_at, self._epoch = True, now, epoch
        self._recorded = {}
        del snapshot["holdings"][self._id]
        ledger.peers.replace(snapshot["holdings"], now)
        flags = snapshot["flags"] | ledger.untold.flags
        ledger.flags = {name for name, raised in flags.items() if raised}
        ledger.recover()
        self._renewal_due = True

    def _take_answer(self, news: News, now: float) -> list[str]:
        ledger, changed = self._ledger, []
        assert self.asked_at is not None
        # Redis read its clock between the question and the answer.
        earliest, latest = news["now"] - now, news["now"] - self.asked_at
        if not earliest - 0.002 <= ledger.epoch_s <= latest + 0.002:
            ledger.epoch_s = (earliest + latest) / 2
        self._answered, self.asked_at = news["sequence"], None
        self._reminders.answered()
        ledger.untold.subtract(news)
        for counter, change in news.get("holds", {}).items():
            add(self._recorded, counter, change)
        denied, open_takes = news.get("denied"), ledger.untold.takes
        for number, take in enumerate(self._asked):
            if open_takes.get(take.lease) is not take:
                continue
            if denied and (verdict := denied.get(str(number))):
                ledger.deny(take, Denial(take.claims[verdict[0]], verdict[1]), now)
                changed += [claim.counter for claim in take.claims]
            else:
                if take.recall:
                    take.recalled = news.get("recalled", {}).get(take.recall)
                ledger.grant(take.lease)
        return changed

    def _all_are_back(self, now: float) -> bool:
        # One exchange may be an old one that a frozen Redis ran late. A second proves the sender
        # had an answer, and has since told all that it admitted alone.
        peers = self._ledger.peers.by_id
        return now - self._joined_at > self._ttl_s or all(
            gateway == self._id or (gateway in peers and peers[gateway].exchanges >= 2)
            for shares in self._ledger.shares
            for gateway in shares.gateways
        )
