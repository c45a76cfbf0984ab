"""What gateways of other releases rely on, since they share Redis during an upgrade."""

import orjson

from gateway.ledger.opening import open_ledger
from policies.claims import Hold, Spend
from tests.ledger.faults import take
from tests.support.gateways import until


async def test_the_keys_and_the_channel_have_their_v1_names(own_redis):
    client = own_redis.client
    async with open_ledger(own_redis.url, "fleet", 10) as ledger:
        await take(ledger, "a", Hold("slots:a", 2, 8), Spend("tokens:b", 500, 600, 60.0))
        assert int(client.hget("fleet:v1", "=slots:a")) == 2
        assert client.exists("fleet:v1:debt:tokens:b")
        update = {"gateway": "abc", "sequence": 2, "now": 0, "holds": {"slots:a": 3}}
        client.publish("fleet:v1:news:0", orjson.dumps(update))
        await until(lambda: ledger.held("slots:a") == 5)
