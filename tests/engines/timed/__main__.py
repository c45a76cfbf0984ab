"""Serves a simulator profile on real vLLM or SGLang, until interrupted."""

import argparse
import signal
from contextlib import suppress

from tests.engines.timed.install import install
from tests.engines.timed.serving import parse_with_profile, start

parser = argparse.ArgumentParser("python -m tests.engines.timed", description=__doc__)
parser.add_argument("--port", type=int, default=8000, help="on loopback (default: %(default)s)")
options, profile = parse_with_profile(parser)

install()
signal.signal(signal.SIGTERM, signal.default_int_handler)
with suppress(KeyboardInterrupt), start(profile, options.port) as server:
    print(f"Starting {profile.scheduler}, with its log in {server.log}", flush=True)
    server.wait_until_ready()
    print(f"KNEEGATE_REPLICAS={server.url}", flush=True)
    raise SystemExit(server.process.wait())
