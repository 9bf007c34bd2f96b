"""Builds KernelBench problems with the rules, from cold caches, and times each bundle afresh in a new process.

    python benchmarks/kernelbench.py KERNELBENCH results.jsonl 2-12 1-8 --verify

Problems that results.jsonl already holds are skipped. docs/benchmarks.md gives the method.
"""

import argparse
import concurrent.futures
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

OPTIONS = {"max_autotune_pointwise": True, "coordinate_descent_tuning": True}


def find(root: Path, problem: str) -> Path:
    level, _, number = problem.partition("-")
    found = sorted(root.glob(f"**/level{level}/{number}_*.py"))
    if not found:
        raise SystemExit(f"{root} holds no problem {problem}. Give a KernelBench checkout, and ids such as 2-12.")
    return found[0]


def time_bundle(spec_path: str, bundle: str) -> dict[str, Any]:
    """The loaded bundle against torch.compile itself, with and without CUDA graphs, whichever is faster."""
    import torch
    from triton.testing import do_bench

    import kopt
    from kopt.profile.timing import Clock, compare, interleave
    from kopt.spec import SpecRef
    from kopt.workers.device import using
    from kopt.workers.loader import load_spec

    device = torch.device("cuda", 0)
    with using(device):
        spec = load_spec(SpecRef(spec_path, "cuda"), seed=0)
        fast = kopt.load(spec.model, bundle, strict=True, on_miss="raise")
        # Under CUDA graphs every input is copied on every call, which for large ones costs more than it saves.
        graphs = [False, True] if sum(x.nbytes for x in spec.inputs if torch.is_tensor(x)) < 2**27 else [False]
        models = [torch.compile(spec.model, options=OPTIONS | {"triton.cudagraphs": on}) for on in graphs] + [fast]
        for model in models:
            for _ in range(3):
                model(*spec.inputs)
        clock = Clock(device)

        def sampler(model: Any) -> Any:
            return lambda: clock.call_ms(lambda: model(*spec.inputs))

        *baselines, ours = interleave([sampler(model) for model in models], seconds=1.0, least=21)
        queued = [do_bench(functools.partial(model, *spec.inputs), return_mode="median") for model in models]
    timing = compare(min(baselines, key=statistics.median), ours)
    return {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "baseline_ms": round(statistics.median(timing.baseline_ms), 4),
        "kopt_ms": round(statistics.median(timing.kopt_ms), 4),
        "speedup": round(timing.speedup, 3),
        "interval": [round(timing.low, 3), round(timing.high, 3)],
        "queued_speedup": round(min(queued[:-1]) / queued[-1], 3),
        "replacements": len(kopt.status(fast).applied),
    }


class Problem:
    """One problem's commands, which share caches that start empty."""

    def __init__(self, name: str, path: Path, folder: Path, scratch: Path) -> None:
        self.row: dict[str, Any] = {"problem": name}
        self.spec, self.bundle, self.log = str(path), str(folder / f"{name}.kopt"), folder / f"{name}.log"
        self.scratch = scratch / name

    def build(self) -> None:
        flags = [f"--compile-option={key}={json.dumps(value)}" for key, value in OPTIONS.items()]
        start = time.monotonic()
        done = self._kopt("build", self.spec, "-o", self.bundle, f"--work-dir={self.scratch}/work", *flags)
        self.row["build_s"] = round(time.monotonic() - start, 1)
        if done.returncode:
            self.row["failure"] = f"build exited with {done.returncode}"

    def verify(self) -> None:
        self.row["verified"] = self._kopt("verify", self.bundle, self.spec).returncode == 0

    def time(self) -> None:
        done = self._python(__file__, "--time", self.spec, self.bundle)
        self.row |= {"failure": "timing failed"} if done.returncode else json.loads(done.stdout.splitlines()[-1])

    def _kopt(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        return self._python("-m", "kopt_cli", *arguments, "--device=cuda")

    def _python(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        caches = {"TORCHINDUCTOR_CACHE_DIR": f"{self.scratch}/inductor", "TRITON_CACHE_DIR": f"{self.scratch}/triton"}
        command, env = [sys.executable, *arguments], os.environ | caches
        with self.log.open("a") as log:
            done = subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=log, text=True, check=False)
            log.write(done.stdout)
        return done


def measure(group: list[Problem], verify: bool) -> None:
    """Step by step for all at once, so that no timing shares the host with a build."""
    for step in (Problem.build, Problem.time, *([Problem.verify] if verify else [])):
        with concurrent.futures.ThreadPoolExecutor(len(group)) as threads:
            list(threads.map(step, [problem for problem in group if "failure" not in problem.row]))
        print(*(json.dumps(problem.row) for problem in group), sep="\n", file=sys.stderr, flush=True)


def main() -> None:
    if sys.argv[1:2] == ["--time"]:
        print(json.dumps(time_bundle(*sys.argv[2:])))
        return
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernelbench", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("problems", nargs="+")
    parser.add_argument("--verify", action="store_true", help="also run `kopt verify` on each bundle")
    parser.add_argument("--jobs", type=int, default=1, help="problems to build side by side")
    parser.add_argument("--keep", type=Path, help="a folder for the bundles and logs")
    args = parser.parse_args()
    lines = args.results.read_text().splitlines() if args.results.exists() else []
    done = {json.loads(line)["problem"] for line in lines}
    todo = [(problem, find(args.kernelbench, problem)) for problem in args.problems if problem not in done]
    for start in range(0, len(todo), args.jobs):
        with tempfile.TemporaryDirectory() as scratch:
            folder = args.keep or Path(scratch)
            folder.mkdir(parents=True, exist_ok=True)
            group = [Problem(name, path, folder, Path(scratch)) for name, path in todo[start : start + args.jobs]]
            measure(group, args.verify)
        with args.results.open("a") as results:
            results.writelines(json.dumps(problem.row | {"side_by_side": len(group)}) + "\n" for problem in group)


if __name__ == "__main__":
    main()
