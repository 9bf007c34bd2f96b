"""A real Ray cluster on 127.0.0.1, whose nodes have a session and a temporary folder each.

`ray start` is not used. With the dashboard and usage statistics both off, its head still starts a process that asks
cloud metadata services where it runs, and reports that statistics are off.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

# For the nodes, and for whatever connects to them. The second stops Ray looking for an outward-facing address.
ENV = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "disabled"}
_QUICK_LOSS = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "health_check_failure_threshold": 4}


class Loopback:
    """The first node is the head."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.address = folder, ""
        self.nodes: dict[str, subprocess.Popen[str]] = {}

    def add(self, name: str, cpus: int = 1, gpus: int = 0, env: Mapping[str, str] = {}) -> None:
        own = self.folder / name
        own.mkdir()
        inherited = {key: value for key, value in os.environ.items() if not key.endswith("_API_KEY")}
        private = {"TMPDIR": str(own), "KOPT_NODE": name, "PYTHONPATH": str(Path(__file__).parents[2])}
        command = [sys.executable, "-P", __file__, name, str(cpus), str(gpus), str(self.folder), self.address]
        with (self.folder / f"{name}.log").open("w") as log:
            node = self.nodes[name] = subprocess.Popen(
                command,
                env=inherited | private | ENV | dict(env),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )
        assert node.stdout
        if not (address := next((line.strip() for line in node.stdout if line.startswith("127.0.0.1:")), "")):
            raise RuntimeError(f"The node {name} did not start:\n{Path(log.name).read_text()}")
        self.address = address

    def kill(self, name: str) -> None:
        """With no warning to anything on it."""
        with self.nodes.pop(name) as node:
            _kill(node.pid)

    def freeze(self, name: str) -> None:
        """It keeps its connections open, and answers none."""
        for pid in _session(self.nodes[name].pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGSTOP)

    def tensors(self, name: str) -> list[int]:
        """The size of each captured tensor that the node holds."""
        sizes = []
        for pid in _session(self.nodes[name].pid):
            with contextlib.suppress(OSError):
                for link in Path(f"/proc/{pid}/fd").iterdir():
                    with contextlib.suppress(OSError):
                        if link.readlink().parent == self.folder / name:
                            sizes.append(link.stat().st_size)
        return sizes


def _kill(leader: int) -> None:
    for pid in sorted(_session(leader), key=lambda pid: pid == os.getpid()):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def _session(leader: int) -> Iterator[int]:
    """Ray gives each of its workers a process group, but they stay in their node's session."""
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(ProcessLookupError):
            if os.getsid(pid) == leader:
                yield pid


@contextlib.contextmanager
def loopback() -> Iterator[Loopback]:
    # Ray's sockets are in here, and a socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as folder:
        cluster = Loopback(Path(folder))
        try:
            yield cluster
        finally:
            for name in reversed(list(cluster.nodes)):
                cluster.kill(name)


def _serve(name: str, cpus: str, gpus: str, folder: str, head: str) -> None:
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class Quiet(Node):
        def start_api_server(self, **options: object) -> None:
            """This is the process that would look outside."""

    parameters = RayParams(
        node_ip_address="127.0.0.1",
        node_name=name,
        gcs_address=head or None,
        num_cpus=int(cpus),
        num_gpus=int(gpus),
        resources={"TPU": 0},  # or Ray may ask a metadata service about them
        object_store_memory=200 << 20,
        temp_dir=folder,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        min_worker_port=0,
        max_worker_port=0,
        _system_config=None if head else _QUICK_LOSS,
    )
    print(Quiet(parameters, head=not head, shutdown_at_exit=False, spawn_reaper=False).gcs_address, flush=True)
    sys.stdin.read()
    _kill(os.getpid())  # whoever started this has gone


if __name__ == "__main__":
    _serve(*sys.argv[1:])
