"""Takes a bundle from one torch version to another and back, by `verify --stamp` and by `build --from`.

python -m benchmarks.reliability.upgrades OLD_PYTHON NEW_PYTHON [--model pooled|attending] [--device cpu|cuda]

Both need kopt's requirements. Prints one JSON line for each direction, and exits with 1 if a step goes wrong.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import kopt

ROOT = Path(__file__).resolve().parents[2]
# Torch 2.11 and 2.14 trace `pooled` alike, and `attending` to different ops.
MODELS = """
import torch

class Pooled(torch.nn.Module):
    def __init__(self, attends):
        super().__init__()
        self.attention = torch.nn.MultiheadAttention(64, 2) if attends else None
        self.linear = torch.nn.Linear(64, 8192)

    def forward(self, x):
        if self.attention:
            x = self.attention(x, x, x, need_weights=False)[0].tanh()
        return self.linear(x).sum(-1)

def make(model, device):
    torch.manual_seed(0)
    rows = 8 if device == "cpu" else 1024
    return Pooled(model == "attending").to(device).eval(), (torch.randn(64, rows, 64, device=device),)
"""
SERVE = """
import json, sys, kopt, torch, models

found = {}
for path in sys.argv[3:]:
    model, inputs = models.make(*sys.argv[1:3])
    try:
        fast = kopt.load(model, path, strict=True)
        kopt.warmup(fast, inputs)
    except kopt.IncompatibleBundle as error:
        found[path] = {"refused": str(error)}
        continue
    with torch.no_grad():
        torch.testing.assert_close(fast(*inputs), model(*inputs), rtol=1e-3, atol=1e-3)
    found[path] = {"applied": list(kopt.status(fast).applied)}
print(json.dumps(found))
"""


class Side:
    """One interpreter, working in the folder that both share."""

    def __init__(self, python: str, folder: Path, model: str, device: str) -> None:
        self.python, self.folder, self.model, self.device = os.path.abspath(python), folder, model, device

    def run(self, *arguments: str, allowed: tuple[int, ...] = (0,)) -> subprocess.CompletedProcess[str]:
        env = {key: value for key, value in os.environ.items() if key == "KOPT_LOCK_DIR" or not key.startswith("KOPT_")}
        env["PYTHONPATH"] = str(ROOT)
        done = subprocess.run([self.python, *arguments], cwd=self.folder, env=env, capture_output=True, text=True)
        require(done.returncode in allowed, f"{self.python} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
        return done

    def kopt(self, *arguments: str, allowed: tuple[int, ...] = (0,)) -> subprocess.CompletedProcess[str]:
        spec = ("models.py:make", "--arg", f"model={self.model}", "--arg", f"device={self.device}")
        return self.run("-m", "kopt_cli", *arguments, *spec, "--device", self.device, "--quiet", allowed=allowed)

    def serve(self, *paths: str) -> dict[str, Any]:
        return json.loads(self.run("-c", SERVE, self.model, self.device, *paths).stdout.splitlines()[-1])


def move(side: Side, old: str, new: str, first: Side | None) -> dict[str, Any]:
    """Takes `old`, from the other side, to this one. With `first`, both sides then stamp it again."""
    stamped, folder = f"stamped-{old}", side.folder
    stamp = side.kopt("verify", old, "--stamp", "-o", stamped, allowed=(0, 1))
    require(stamp.returncode == 0 or "--from" in stamp.stderr, f"A gate failed:\n{stamp.stdout}{stamp.stderr}")
    counts = [len(kopt.inspect(folder / stamped).evidence)] if stamp.returncode == 0 else []
    for again in (first, side) if first and counts else ():
        again.kopt("verify", stamped, "--stamp", "-o", stamped, "--accuracy-only" if again is first else "--seed=1")
        counts.append(len(kopt.inspect(folder / stamped).evidence))
    side.kopt("build", "--from", old, "-o", new, "--work-dir", f"work-{new}")
    served = side.serve(old, new, *[stamped] * bool(counts))
    before, after = kopt.inspect(folder / old), kopt.inspect(folder / new)
    versions = [bundle.evidence[0].environment.torch for bundle in (before, after)]
    refusal = served[old].get("refused", "")
    named = all(".".join(version.split(".")[:2]) in refusal for version in versions)
    require(named and "--stamp" in refusal, f"The refusal does not name both versions and the way out: {served[old]}")
    require(all(served[path].get("applied") for path in served.keys() - {old}), f"Not accepted: {served}")
    require(any(note.startswith("Carried over") for note in after.build.notes), f"Nothing carried: {after.build.notes}")
    require(counts[-1:] == counts[-2:-1] or len(counts) < 2, f"Stamping again added evidence: {counts}")
    return {
        "model": side.model,
        "torch": versions,
        "refusal": refusal,
        "stamp": served[stamped] if counts else {"refused": stamp.stderr.strip().splitlines()[-1]},
        "evidence_after_each_stamp": counts,
        "from": served[new] | {"notes": after.build.notes},
    }


def require(holds: object, message: str) -> None:
    if not holds:
        sys.exit(message)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pythons", nargs=2, metavar="PYTHON")
    parser.add_argument("--model", choices=("pooled", "attending"), default="pooled")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "models.py").write_text(MODELS)
        one, other = (Side(python, Path(name), given.model, given.device) for python in given.pythons)
        one.kopt("build", "-o", "first.kopt")
        print(json.dumps(move(other, "first.kopt", "second.kopt", one)), flush=True)
        print(json.dumps(move(one, "second.kopt", "third.kopt", None)))


if __name__ == "__main__":
    main()
