"""Kills builds of a small model on the CPU at seeded random points, and resumes each.

python -m benchmarks.reliability.kills [--builds 20] [--seed 0] [--chained] [-o benchmarks/results/kills.jsonl]

Each build starts with an empty journal and empty compiler caches, and resumes with what the kill left of them. Builds
take turns through the phases, the ways to be killed and the two front ends. The point within a phase is random. With
--chained, a resumed build is killed again in the next phase, and the fifth resumes to the end, which is far cheaper.
"""

import argparse
import contextlib
import ctypes
import importlib
import json
import os
import random
import select
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import kopt

SPEC = """
import torch

class Model(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).sum(-1)

def make():
    torch.manual_seed(0)
    return Model(128, 512).eval(), (torch.randn(128, 128),)
"""
# The progress line with which each phase starts.
PHASES = {"trace": "Tracing", "profile": "Compiling", "trial": "trying", "proof": "checking", "write": "the speed of"}
KILLS = {
    "SIGKILL to the parent": (os.kill, signal.SIGKILL),
    "SIGKILL to the group": (os.killpg, signal.SIGKILL),
    "Ctrl-C": (os.killpg, signal.SIGINT),
}
# Plain C++ with no precompiled header, which is the quickest to compile from cold.
CHEAP = {"ATEN_CPU_CAPABILITY": "default", "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0", "OMP_NUM_THREADS": "1"}
GRACE_SECONDS = 60
_PR_SET_CHILD_SUBREAPER = 36

Row = dict[str, Any]


def make() -> Any:
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(SPEC, namespace)
    return namespace["make"]()


def command_line() -> None:
    os.execv(sys.executable, [sys.executable, "-m", "kopt_cli", "build", "../spec.py:make"])


def library() -> None:
    model, inputs = make()
    kopt.build(model, inputs, "model.kopt")


def serve() -> None:
    import torch

    model, inputs = make()
    fast = kopt.load(model, "model.kopt", strict=True, on_miss="raise")
    with torch.no_grad():
        torch.testing.assert_close(fast(*inputs), model(*inputs), atol=1e-4, rtol=1e-4)
    assert kopt.status(fast).applied


FRONTS = {"kopt build": command_line, "kopt.build": library}


class Run:
    """A process with a session of its own, as a shell would start it. It is forked, so torch is imported once."""

    def __init__(self, work: Callable[[], None], folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self.said = ""
        self._pipe, theirs = os.pipe()
        self.pid = os.fork()
        if self.pid:
            os.close(theirs)
            return
        code = 1
        try:
            os.setsid()
            os.chdir(folder)
            os.dup2(theirs, 1)
            os.dup2(theirs, 2)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "cache")
            work()
            code = 0
        except KeyboardInterrupt:
            code = 130
        except Exception:  # noqa: BLE001 - the exit code reports it
            traceback.print_exc()
        finally:
            os._exit(code)

    def until(self, words: str | None, seconds: float = 900) -> None:
        """Reads until the words come, the output ends or the time is up."""
        deadline = time.monotonic() + seconds
        while words is None or words not in self.said:
            ready = select.select([self._pipe], [], [], max(0, deadline - time.monotonic()))[0]
            if not ready or not (data := os.read(self._pipe, 1 << 16)):
                return
            self.said += data.decode(errors="replace")

    def end(self) -> tuple[int, float]:
        """The exit code, and how long the last of its descendants outlived it."""
        code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        start = time.monotonic()
        with contextlib.suppress(ChildProcessError):  # Orphans become our children, so this says that none is left.
            while time.monotonic() - start < GRACE_SECONDS:
                os.waitpid(-1, os.WNOHANG)
                time.sleep(0.01)
        outlived = time.monotonic() - start
        self.until(None, 0)
        os.close(self._pipe)
        return code, outlived

    def unmet(self, checks: dict[str, bool]) -> list[str]:
        if failed := [name for name, held in checks.items() if not held]:
            print(f"Failed: {', '.join(failed)}\n{self.said}", file=sys.stderr, flush=True)
        return failed


def phase_seconds(front: str, folder: Path) -> dict[str, float]:
    """From a build that is left alone."""
    run, starts = Run(FRONTS[front], folder), []
    for words in (*PHASES.values(), None):
        run.until(words)
        starts.append(time.monotonic())
    if run.end()[0]:
        sys.exit(f"A build failed with no kill:\n{run.said}")
    return {phase: starts[i + 1] - starts[i] for i, phase in enumerate(PHASES)}


def kill(front: str, how: str, phase: str, delay: float, folder: Path, old: Path) -> Row:
    folder.mkdir(exist_ok=True)
    bundle = Path(shutil.copy(old, folder))
    run = Run(FRONTS[front], folder)
    run.until(PHASES[phase])
    run.until([*PHASES.values(), None][list(PHASES).index(phase) + 1], delay)
    send, number = KILLS[how]
    send(run.pid, number)
    code, outlived = run.end()
    if code == 0 and phase == "write" and delay:  # It finished first, which does not count.
        return kill(front, how, phase, 0, folder, old)
    left = "old" if bundle.read_bytes() == old.read_bytes() else "new" if proved(bundle, old) else "damaged"
    checks = {
        "reached the phase": PHASES[phase] in run.said,
        "ended by the signal": code in (128 + number, -number) and "Traceback" not in run.said,
        "bundle whole": left == "old" or (left == "new" and phase == "write"),
        "no process behind": outlived < GRACE_SECONDS,
    }
    point = {"front": front, "kill": how, "phase": phase, "delay_s": round(delay, 3), "bundle": left}
    return point | {"journalled": len(journal(folder)), "outlived_s": round(outlived, 2), "failed": run.unmet(checks)}


def resume(front: str, folder: Path, old: Path) -> list[str]:
    """The checks that it failed."""
    before, bundle = journal(folder), folder / "model.kopt"
    bundle.unlink()
    run = Run(FRONTS[front], folder)
    resumed = run.end()[0] == 0 and proved(bundle, old)
    after = journal(folder)
    checks = {
        "resumed": resumed,
        "serves": resumed and Run(serve, folder).end()[0] == 0,
        "nothing redone": after[: len(before)] == before and len({json.loads(x)["key"] for x in after}) == len(after),
        "nothing blamed": not any('"failed"' in line for line in after),
        "no files behind": not [*folder.glob(".kopt-*"), *folder.glob(".kopt/captured*")],
    }
    return run.unmet(checks)


def journal(folder: Path) -> list[str]:
    return (folder / ".kopt/journal/journal.jsonl").read_text().splitlines()


def proved(bundle: Path, reference: Path) -> bool:
    """Whether it opens, keeps what a build with no kill keeps, and has passed all four gates."""
    try:
        found = kopt.inspect(bundle)
    except kopt.BundleError:
        return False
    passed = [gate.status for gate in found.evidence[0].gates] == ["passed"] * 4
    return passed and found.stitch.replacements == kopt.inspect(reference).stitch.replacements


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """A folder with the SPEC, and this process made ready to fork builds that write nowhere else."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    with tempfile.TemporaryDirectory() as folder:
        tempfile.tempdir = folder
        os.environ.update(CHEAP, TMPDIR=folder, KOPT_LOCK_DIR=folder, CUDA_VISIBLE_DEVICES="")
        os.environ["PYTHONPATH"] = str(Path(kopt.__file__).parents[1])
        Path(folder, "spec.py").write_text(SPEC)
        for module in ("kopt.pipeline.device.models", "torch._inductor.compile_fx"):
            importlib.import_module(module)
        yield Path(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--builds", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--chained", action="store_true", help="Kill a resumed build again, once in each phase.")
    parser.add_argument("-o", "--output", default="benchmarks/results/kills.jsonl")
    args = parser.parse_args()
    draw, passed, length = random.Random(args.seed), 0, len(PHASES) if args.chained else 1
    with scratch() as root, open(args.output, "w") as output:
        seconds = {front: phase_seconds(front, root / front.replace(" ", "-")) for front in FRONTS}
        old = root / "kopt-build/model.kopt"
        for chain, first in enumerate(range(0, args.builds, length)):
            front, folder, rows = list(FRONTS)[chain % len(FRONTS)], root / str(chain), []
            for i in range(first, min(first + length, args.builds)):
                how, phase = (list(turns)[i % len(turns)] for turns in (KILLS, PHASES))
                rows.append(kill(front, how, phase, draw.random() * seconds[front][phase], folder, old))
            failed = resume(front, folder, old)
            for row in rows:
                row |= {"work_folder": chain, "failed": row["failed"] + failed}
                passed += not row["failed"]
                for stream in (output, sys.stdout):
                    print(json.dumps(row), file=stream, flush=True)
    print(f"{passed} of {args.builds} killed builds passed every check.")
    sys.exit(passed != args.builds)


if __name__ == "__main__":
    main()
