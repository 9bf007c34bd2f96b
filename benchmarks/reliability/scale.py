"""Builds one model locally and then spread out, and fails unless every build keeps the same replacements.

With no flag, it spreads over two CPU nodes on loopback, and then again with one killed midway.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import click
import torch
from torch import nn

import kopt
from benchmarks.reliability.loopback import ENV, Loopback, loopback


class Heads(nn.Module):
    """Three regions, where algebra wins by so much that noise does not decide what is kept."""

    def __init__(self) -> None:
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(384, width) for width in (640, 768, 896))

    def forward(self, x: torch.Tensor) -> list[torch.Tensor]:
        return [head(x).sum(-1) for head in self.heads]


def heads(device: str) -> tuple[nn.Module, tuple[torch.Tensor]]:
    return Heads().to(device).eval(), (torch.randn(256 if device == "cuda" else 4, 200, 384, device=device),)


def build(label: str, spec: list[str], *flags: str, meanwhile: Callable[[], None] = lambda: None) -> list[str]:
    """The ids of the replacements kept, which cover their regions and sources."""
    with tempfile.TemporaryDirectory() as folder:
        bundle, start = Path(folder, "model.kopt"), time.monotonic()
        command = [sys.executable, "-m", "kopt_cli", "build", *spec, "-o", str(bundle), "--work-dir", folder, *flags]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                meanwhile()
                time.sleep(0.2)
        if process.returncode:
            sys.exit(f"{label}: the build failed.")
        found = kopt.inspect(bundle)
        journal = Path(folder, "journal", "journal.jsonl").read_text()
    if "crashed with" in journal:
        sys.exit(f"{label}: the journal blames a candidate for a crash.")
    kept = sorted(replacement.id for replacement in found.stitch.replacements)
    print(f"{label}: {time.monotonic() - start:.0f} s, kept {', '.join(kept) or 'nothing'}", flush=True)
    return kept


def on_loopback(cluster: Loopback, spec: list[str]) -> list[list[str]]:
    held: set[str] = set()

    def note_holders() -> None:
        held.update(filter(cluster.tensors, cluster.nodes))

    def kill_when_busy() -> None:
        if "second" in cluster.nodes and cluster.tensors("second"):
            time.sleep(0.5)  # the job follows its tensors
            cluster.kill("second")

    cluster.add("head")
    cluster.add("second")
    whole = build("two nodes", spec, "--ray", cluster.address, meanwhile=note_holders)
    if held != set(cluster.nodes) or any(map(cluster.tensors, cluster.nodes)):
        sys.exit("Both nodes should have held tensors during the build, and neither after it.")
    maimed = build("two nodes, one killed", spec, "--ray", cluster.address, meanwhile=kill_when_busy)
    if "second" in cluster.nodes:
        sys.exit("The second node got no job, so it was not killed.")
    return [whole, maimed]


@click.command(help=__doc__)
@click.option("--devices", metavar="N,N", help="This machine's GPUs.")
@click.option("--ray", metavar="ADDRESS", help="Your own cluster.")
@click.option("--spec", "other", help="Another model. Near ties between its candidates may fall either way.")
def main(devices: str | None, ray: str | None, other: str | None) -> None:
    flags = [f"--{name}={value}" for name, value in (("devices", devices), ("ray", ray)) if value]
    device = "cuda" if flags and torch.cuda.is_available() else "cpu"
    spec = [other] if other else ["benchmarks.reliability.scale:heads", "--arg", f"device={device}"]
    spec += ["--device", device]
    local = build("local", spec)
    if flags:
        spread = [build(" ".join(flags), spec, *flags)]
    else:
        os.environ.update(ENV)
        with loopback() as cluster:
            spread = on_loopback(cluster, spec)
    if not local or any(kept != local for kept in spread):
        sys.exit("The builds should keep the same replacements, and at least one.")
    print("Every build kept the same replacements.")


if __name__ == "__main__":
    main()
