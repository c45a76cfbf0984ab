"""The admin port with ranks and aliases, which give one thing several names."""

from operator import itemgetter

from policies.principal import ANONYMOUS
from policies.request import Demand, Request
from policies.ticket import Ticket
from tests.replicas.fakes import FakeReplica
from tests.replicas.test_ranks import vllm_with
from tests.support.fleets import bearer
from tests.support.gateways import gateway_in_loop, until
from tests.support.replica import MockReplica


async def test_a_drain_of_a_server_counts_the_requests_on_all_its_ranks():
    async with (
        FakeReplica(vllm_with(0, 1)) as server,
        gateway_in_loop(server, wait=False, admin_key="k") as gateway,
    ):
        await until(lambda: sum(r.serving for r in gateway.gate.fleet.replicas.values()) == 2)
        for id in "ab":
            request = Request(
                id, ANONYMOUS, Demand(None, 10, False, text_bytes=40), ANONYMOUS.service_class
            )
            await gateway.gate.admit(Ticket(request))

        async def call(path):
            async with gateway.session.post(gateway.admin_url + path, headers=bearer("k")) as got:
                return itemgetter("drained", "in_flight")(await got.json())

        assert await call(f"/replicas/{server.name}/drain") == (True, 2)
        assert await call(f"/replicas/{server.name}@1/resume") == (True, 1)
        assert await call(f"/replicas/{server.name}/resume") == (False, 2)


async def test_an_alias_among_a_principals_models_is_no_problem(tmp_path):
    files = {"fleet_file": tmp_path / "fleet.toml", "principals_file": tmp_path / "callers.toml"}
    files["fleet_file"].write_text('[models.m]\naliases = ["fast"]')
    files["principals_file"].write_text('[principals.a]\nkeys = ["a"]\nmodels = ["fast", "slow"]')
    async with MockReplica(model="m") as replica, gateway_in_loop(replica, **files) as gateway:
        (problem,) = gateway.parts.admin.status()["problems"]
        assert "'slow'" in problem
