"""What watching replicas costs an idle gateway. Run as `python -m benchmarks.replicas`."""

import asyncio
import os
import socket
import time
from pathlib import Path
from statistics import quantiles

from aiohttp import web

from tests.replicas.fakes import vllm
from tests.support.gateways import gateway_process

WINDOW_S = 15
BUCKET = 'vllm:some_histogram_seconds_bucket{engine="0",le="0.5",model_name="m"} 1.0\n'
ROUTES = vllm()
HEAD, _, POOL_LINE = ROUTES["/metrics"].rstrip().rpartition("\n")
PAGE = f"{BUCKET * 100}{HEAD}\n{BUCKET * 570}{POOL_LINE}\n".encode()


async def answer(request):
    if request.path.endswith("/metrics"):
        return web.Response(body=PAGE)
    return web.json_response(ROUTES["/v1/models"])


def cpu_s(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


async def round_trips_ms(gateway):
    """A stream waits behind the probes for as long as a health check does."""
    times = []
    for _ in range(500):
        began = time.perf_counter()
        async with gateway.session.get(gateway.admin_url + "/healthz"):
            times.append(1000 * (time.perf_counter() - began))
        await asyncio.sleep(0.01)
    return times


async def measure(name, urls):
    began = time.perf_counter()
    async with gateway_process(*urls) as gateway:
        ready_s = time.perf_counter() - began
        await asyncio.sleep(3)
        before = cpu_s(gateway.process)
        await asyncio.sleep(WINDOW_S)
        share = (cpu_s(gateway.process) - before) / WINDOW_S
        p99_ms = quantiles(await round_trips_ms(gateway), n=100)[-1]
    print(f"| {name} | {ready_s:.2f} s | {share:.1%} | {p99_ms:.1f} ms |", flush=True)


async def main():
    server = await asyncio.get_running_loop().create_server(
        web.Server(answer), "127.0.0.1", 0, backlog=1024
    )
    urls = [f"127.0.0.1:{server.sockets[0].getsockname()[1]}/{number}" for number in range(256)]
    print("| Replicas | Start to ready | CPU, of one core | P99 of a health check |")
    print("|---|---|---|---|")
    await measure("2", urls[:2])
    with socket.create_server(("127.0.0.1", 0)) as silent:
        await measure("2, one silent", [f"127.0.0.1:{silent.getsockname()[1]}", urls[0]])
    await measure("256", urls)


if __name__ == "__main__":
    asyncio.run(main())
