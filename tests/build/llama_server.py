"""llama.cpp's `llama-server` on loopback, for the one test that talks to a real model."""

import contextlib
import socket
import subprocess
import time
from pathlib import Path

import httpx

# Many small models ship a template that drops tools.
TEMPLATE = Path(__file__).with_name("llama_server.jinja")
_START_SECONDS = 120
# A weak model may write until its context is full, so that is small.
_FLAGS = ["--jinja", "--ctx-size", "2048", "--parallel", "1", "--threads", "1"]


@contextlib.contextmanager
def llama_server(gguf_path, log_path):
    """Serves the model, and yields the base URL once it is loaded."""
    port = _free_port()
    command = ["llama-server", "--model", gguf_path, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--chat-template-file", TEMPLATE, *_FLAGS]
    with open(log_path, "wb") as log, subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT) as process:
        try:
            _wait_until_loaded(process, f"http://127.0.0.1:{port}/health", log_path)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _wait_until_loaded(process, url, log_path):
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(httpx.TransportError):
            if httpx.get(url, trust_env=False).is_success:
                return
        time.sleep(0.2)
    ending = Path(log_path).read_text(errors="replace")[-2000:]
    raise RuntimeError(f"llama-server did not start. Its log ends:\n{ending}")
