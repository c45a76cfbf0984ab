"""The soak's fleet, and each fault that can be done to it."""

import asyncio
import gzip
import signal
import tempfile
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

from benchmarks.fleet.engines import KNEE, MAX_CONCURRENT, REQUESTS_PER_MINUTE, Engine, Limits
from tests.support.fleets import sharing
from tests.support.gateways import gateway_process, raw_connection
from tests.support.redis import RedisServer

PRINCIPALS = f"""
[principals.free]
keys = ["free"]
[principals.metered]
keys = ["metered"]
tokens_per_day = 1e9
[principals.narrow]
keys = ["narrow"]
max_concurrent = {MAX_CONCURRENT}
max_queued = 12
[principals.rated]
keys = ["rated"]
requests_per_minute = {REQUESTS_PER_MINUTE}
class = "batch"
[principals.hostile]
keys = ["hostile"]
"""
_UNFINISHED_UPLOAD = (
    b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer hostile\r\n"
    b"Content-Encoding: gzip\r\nContent-Length: 100000\r\n\r\n"
) + gzip.compress(b" " * 30 * 2**20)[:-8]


class Wire:
    """One gateway's way to Redis."""

    def __init__(self, redis_port):
        self.is_cut = False
        self._redis_port = redis_port

    async def carry(self, reader, writer):
        with suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._redis_port)
            await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))
        writer.close()

    async def _copy(self, reader, writer):
        with suppress(OSError):
            while (data := await reader.read(2**16)) and not (self.is_cut or writer.is_closing()):
                writer.write(data)
        writer.close()


class Site(AsyncExitStack):
    def __init__(self, dice):
        super().__init__()
        self.limits = Limits()
        self.serving = []  # As a load balancer would list them.
        self.started = []
        self.spared = None  # Never restarted, so that its memory can be followed.
        self._dice = dice

    async def start(self):
        self.redis = self.enter_context(RedisServer())
        self._directory = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._principals = self._directory / "principals.toml"
        self._principals.write_text(PRINCIPALS)
        self.engines = [await self.enter_async_context(Engine(self.limits)) for _ in range(2)]
        await asyncio.gather(*map(self._start_gateway, range(3)))
        await sharing(self.serving)

    def faults(self):
        return {
            "replica death": self._kill_replica,
            "hang": lambda: self._ail("hang", 25),
            "errors inside 200": lambda: self._ail("errors inside 200", 10),
            "slow probes": lambda: self._ail("slow probes", 15),
            "Redis restart": lambda: self._without_redis(self._pause),
            "Redis freeze": self._freeze_redis,
            "gateway killed": lambda: self._restart(self._restartable()[0], signal.SIGKILL),
            "rolling restart": self._roll,
            "rolling restart without Redis": lambda: self._without_redis(self._roll_apart),
            "cut off": self._cut_off,
            "reload": self._reload,
            "SIGHUP": self._hang_up,
            "hostile uploads": self._upload,
        }

    async def _start_gateway(self, place):
        wire = Wire(self.redis.port)
        server = await asyncio.start_server(wire.carry, "127.0.0.1", 0)
        self.callback(server.close)
        # Like a pod, one gateway keeps no state from one run to the next.
        state = self._directory / f"state-{place or len(self.started) + 3}"
        starting = gateway_process(
            *self.engines,
            redis_url=f"redis://127.0.0.1:{server.sockets[0].getsockname()[1]}",
            knee=KNEE,
            kv_tokens=2000,
            principals_file=self._principals,
            state_dir=state,
            drain_delay=1,
        )
        gateway = await self.enter_async_context(starting)
        gateway.place, gateway.wire, gateway.killed = place, wire, False
        self.serving.append(gateway)
        self.started.append(gateway)

    async def _pause(self, longest_s=8):
        await asyncio.sleep(self._dice.uniform(0, longest_s))

    def _restartable(self):
        gateways = [each for each in self.serving if each is not self.spared]
        return self._dice.sample(gateways, len(gateways))

    @asynccontextmanager
    async def _apart(self, gateways):
        self.limits.allowance = gateways
        yield
        await asyncio.sleep(1)
        self.limits.allowance = 0

    async def _kill_replica(self):
        engine = self._dice.choice(self.engines)
        await engine.die()
        await self._pause()
        await engine.__aenter__()

    async def _ail(self, ailment, longest_s):
        engine = self._dice.choice(self.engines)
        engine.ailment = ailment
        await self._pause(longest_s)
        engine.ailment = None

    async def _without_redis(self, meanwhile):
        self.redis.kill()
        await meanwhile()
        await asyncio.to_thread(self.redis.start)

    async def _freeze_redis(self):
        self.redis.freeze()
        await self._pause()
        self.redis.thaw()

    async def _restart(self, gateway, number):
        self.serving.remove(gateway)
        gateway.killed = number == signal.SIGKILL
        gateway.process.send_signal(number)
        await gateway.process.wait()
        await self._start_gateway(gateway.place)

    async def _roll(self):
        for gateway in self._restartable():
            await self._restart(gateway, signal.SIGTERM)

    async def _roll_apart(self):
        async with self._apart(gateways=1):
            await self._roll()
            await self._pause()

    async def _cut_off(self):
        wire = self._dice.choice(self.serving).wire
        async with self._apart(gateways=1):
            wire.is_cut = True
            await self._pause(25)
            wire.is_cut = False

    async def _reload(self):
        self._principals.write_text(PRINCIPALS)

    async def _hang_up(self):
        for gateway in self.serving:
            gateway.process.send_signal(signal.SIGHUP)

    async def _upload(self):
        gateway = self._dice.choice(self._restartable())
        connections = [await raw_connection(gateway, _UNFINISHED_UPLOAD) for _ in range(20)]
        await self._pause()
        for _, writer in connections:
            writer.close()
