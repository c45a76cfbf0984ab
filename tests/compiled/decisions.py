"""Prints a digest of each of a few replays. `make test-compiled` compares them between builds.

Compiled code can differ in silence: it keeps no tuple's identity, and makes a list of a generator.
"""

import hashlib
from dataclasses import replace

from gateway.loadtest.synthetic.workloads import Lengths, Traffic, generate, poisson
from gateway.loadtest.virtual.fronts import Gateways
from gateway.loadtest.virtual.replay import replay
from gateway.simulator.profile import PROFILES
from policies.config import Config, Mode, Order
from policies.principal import Principal, ServiceClass
from tests.support import agents

CHAT = Traffic(Lengths(800, 0.8), Lengths(130, 0.8), shared_tokens=300)
PRINCIPALS = {
    "tight": Principal("tight", weight=2, target_tpot_s=0.07, max_concurrent=12),
    "thrifty": Principal("thrifty", tokens_per_minute=40_000, max_queued=8),
    "batch": Principal("batch", service_class=ServiceClass.BATCH),
}
TARGETS = Config(order=Order.GOODPUT, target_ttft_s=2, target_tpot_s=0.1)
FRONTS = {
    "no targets": Gateways(knee=8),
    "targets": Gateways(TARGETS),
    "pacing": Gateways(replace(TARGETS, target_itl_s=0.25)),
    "unstreamed": Gateways(TARGETS, streamed=False),
    "principals": Gateways(TARGETS, principals=PRINCIPALS),
    "observing": Gateways(replace(TARGETS, mode=Mode.OBSERVE), principals=PRINCIPALS),
}


def show(name, records):
    assert any(record.replica for record in records)
    print(name, hashlib.sha256(repr(records).encode()).hexdigest())


if __name__ == "__main__":
    mix = [replace(CHAT, principal=name) for name in PRINCIPALS]
    overload = generate(poisson(6, 90, 1), mix, 1)
    for name, front in FRONTS.items():
        fleet = [PROFILES["l4-qwen3-8b"]] * 2
        show(name, replay(overload, fleet, front, count_gaps=False).records)
    show("agents", agents.play(agents.agents(30), agents.WITH_TARGETS))
