"""Part of `make test-deploy`."""

import asyncio
import json
import re
from contextlib import suppress

import aiohttp
import pytest
import yaml

from tests.deploy.stack import compose_services, running_stack
from tests.support.docs import block
from tests.support.programs import REPOSITORY, output_of

PANELS = json.loads((REPOSITORY / "deploy/helm/monitoring/dashboard.json").read_text())["panels"]
QUERIES = {
    re.sub(r"\$__(rate_interval|range)", "1m", target["expr"]).replace("$job", "kneegate")
    for panel in PANELS
    for target in panel.get("targets", ())
}
# The stack has no observe mode, agents, fallback or monthly budget.
UNUSED_FEATURES = re.compile('_would_|_session|_fallbacks|budget="tokens_per_month"')
UNUSED = set(filter(UNUSED_FEATURES.search, QUERIES))
WITH_VLLM = ("docker-compose.yml", "docker-compose.vllm.yml")


@pytest.mark.parametrize("files", [WITH_VLLM[:1], WITH_VLLM])
def test_ports_bind_to_loopback_and_mounted_files_exist(files):
    for service in compose_services(*files).values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
        mounts = [each for each in service.get("volumes", ()) if each["type"] == "bind"]
        assert all((REPOSITORY / each["source"]).exists() for each in mounts)


def test_the_override_swaps_the_simulation_for_vllm():
    services = compose_services(*WITH_VLLM)
    assert {"vllm-1", "vllm-2"} <= services.keys() and not {
        "replica-1",
        "traffic",
    } & services.keys()
    assert "vllm-2:8000" in services["gateway-2"]["environment"]["KNEEGATE_REPLICAS"]
    assert services["gateway-2"]["environment"]["KNEEGATE_PRINCIPALS_FILE"] == ""


def test_grafana_is_pointed_at_the_mounted_dashboard():
    grafana = compose_services("docker-compose.yml")["grafana"]
    home = grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    provider = yaml.safe_load((REPOSITORY / "deploy/compose/grafana-dashboards.yml").read_text())
    assert home in [volume["target"] for volume in grafana["volumes"]]
    assert home.startswith(provider["providers"][0]["options"]["path"])


async def test_the_stack_fills_the_dashboard_and_real_trouble_fires_its_alerts(tmp_path):
    connector = aiohttp.TCPConnector(limit=0)
    with running_stack(tmp_path) as stack:
        async with aiohttp.ClientSession(connector=connector) as session:

            async def query(text):
                with suppress(aiohttp.ClientError):
                    url = stack.url("prometheus", 9090) + "/api/v1/query"
                    async with session.get(url, params={"query": text}) as answer:
                        series = (await answer.json())["data"]["result"]
                        return [each for each in series if each["value"][1] != "NaN"]
                return []

            async def wait_for_data(queries, timeout_s):
                missing = set(queries)
                for _ in range(timeout_s // 3):
                    await asyncio.sleep(3)
                    if not (missing := {each for each in missing if not await query(each)}):
                        return
                raise AssertionError(f"No data: {missing}\n{stack.log('gateway-1')[-2000:]}")

            async def keep_asking(url, prompt_tokens, output_tokens, number):
                for turn in range(200):
                    body = {
                        "prompt": [number * 200 + turn] * prompt_tokens,
                        "max_tokens": output_tokens,
                        "stream": True,
                    }
                    headers = {"Authorization": "Bearer sk-you"}
                    async with session.post(
                        f"{url}/v1/completions", json=body, headers=headers
                    ) as r:
                        await r.read()
                    assert r.status in (200, 503)
                    await asyncio.sleep(2)

            await wait_for_data(QUERIES - UNUSED, 240)
            assert not [each for each in UNUSED if await query(each)]
            assert not await query('ALERTS{alertstate="firing"}')
            curl = block("deploying.md", "sk-you").replace("127.0.0.1", stack.hosts["gateway-1"])
            assert json.loads(output_of("bash", "-c", curl))["usage"]["completion_tokens"] == 5

            async with asyncio.TaskGroup() as group:
                gateways = [stack.url(f"gateway-{n}", 8080) for n in (1, 2)]
                flood = [keep_asking(gateways[n % 2], 2000, 100, n) for n in range(150)]
                bypass = [keep_asking(stack.url("replica-1", 8000), 300, 400, n) for n in range(60)]
                callers = [group.create_task(each) for each in flood + bypass]
                stack.stop("redis")
                alerts = ("Shedding", "Retractions", "RedisDegraded")
                firing = [f'ALERTS{{alertname="Kneegate{a}", alertstate="firing"}}' for a in alerts]
                await wait_for_data(firing, 360)
                for caller in callers:
                    caller.cancel()

            stack.start("redis")
            await wait_for_data(
                ["sum(kneegate_redis_degraded) == 0", "min(kneegate_gateways) == 2"], 60
            )
        assert all(process.poll() is None for process in stack.processes.values())
        assert not [name for name in stack.services if "Traceback" in stack.log(name)]
