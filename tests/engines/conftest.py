"""The engines under test: those at ENGINE_URL, or else two llama.cpp servers started here."""

import asyncio
import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from gateway.replicas.address import parse_replicas
from tests.engines.fleet import Fleet

INSTALLED = Path(__file__).parents[2] / ".engines"
FIGURES = pytest.StashKey[list]()


@contextmanager
def llama_server(log_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [
        *(INSTALLED / "llama/bin/llama-server", "-m", INSTALLED / "model.gguf", "--alias", "smol"),
        *("--host", "127.0.0.1", "--port", str(port), "--metrics", "--threads", "1"),
        *("--ctx-size", "512", "--embeddings", "--pooling", "mean"),
        # Reusing a prompt changes the rounding, and with it a greedy answer now and then.
        "--no-cache-prompt",
    ]
    with log_path.open("wb") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture(scope="session")
def fleet(tmp_path_factory):
    with ExitStack() as stack:
        if not (urls := os.environ.get("ENGINE_URL")):
            logs = tmp_path_factory.mktemp("llama")
            urls = ",".join(stack.enter_context(llama_server(logs / name)) for name in "ab")
        yield asyncio.run(Fleet.once_ready(parse_replicas(urls)))


@pytest.fixture
def report(request):
    """Give a function that adds a line to the figures printed at the end."""
    return request.config.stash.setdefault(FIGURES, []).append


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.section("figures")
    for line in config.stash.get(FIGURES, []):
        terminalreporter.line(line)
