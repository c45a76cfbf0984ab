"""The admin port with ranks and aliases, which give one thing several names."""

import json

from tests.replicas.fakes import FakeReplica
from tests.replicas.test_ranks import vllm_with
from tests.support.admin import admin_bench, eventually
from tests.support.fleets import bearer
from tests.support.gateways import gateway_in_loop
from tests.support.replica import MockReplica


async def test_a_drain_of_a_server_counts_the_requests_on_all_its_ranks():
    async with (
        FakeReplica(vllm_with(0, 1)) as server,
        admin_bench(0, replicas=server.url, admin_key="k") as bench,
    ):
        await eventually(lambda: sum(r.serving for r in bench.gate.fleet.replicas.values()) == 2)
        for _ in range(2):
            await bench.admit()

        async def call(path):
            answer = json.loads((await bench.ask(path, "POST", headers=bearer("k")))[1])
            return answer["drained"], answer["in_flight"]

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
