"""Builds KernelBench problems with the rules, from cold caches, and times each bundle afresh in a new process.

    python benchmarks/kernelbench.py KERNELBENCH results.jsonl 2-12 1-8 --verify

Problems that results.jsonl already holds are skipped. docs/benchmarks.md gives the method.
"""

import argparse
import concurrent.futures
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
    timing = compare(min(baselines, key=statistics.median), ours)
    return {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "baseline_ms": round(statistics.median(timing.baseline_ms), 4),
        "kopt_ms": round(statistics.median(timing.kopt_ms), 4),
        "speedup": round(timing.speedup, 3),
        "interval": [round(timing.low, 3), round(timing.high, 3)],
        "replacements": len(kopt.status(fast).applied),
    }


def measure(problem: str, path: Path, folder: Path, verify: bool) -> dict[str, Any]:
    bundle = str(folder / f"{problem}.kopt")
    row: dict[str, Any] = {"problem": problem}
    with tempfile.TemporaryDirectory() as cold, (folder / f"{problem}.log").open("w") as log:
        env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": f"{cold}/inductor", "TRITON_CACHE_DIR": f"{cold}/triton"}

        def run(*arguments: str, stdout: Any = log) -> subprocess.CompletedProcess[bytes]:
            return subprocess.run([sys.executable, *arguments], env=env, stdout=stdout, stderr=log, check=False)

        flags = [f"--compile-option={key}={json.dumps(value)}" for key, value in OPTIONS.items()]
        start = time.monotonic()
        built = run("-m", "kopt_cli", "build", str(path), "-o", bundle, "--device=cuda", f"--work-dir={cold}/w", *flags)
        row["build_s"] = round(time.monotonic() - start, 1)
        if built.returncode:
            return row | {"failure": f"build exited with {built.returncode}"}
        with concurrent.futures.ThreadPoolExecutor() as beside:
            checked = verify and beside.submit(run, "-m", "kopt_cli", "verify", bundle, str(path), "--device=cuda")
            timed = run(__file__, "--time", str(path), bundle, stdout=subprocess.PIPE)
            row |= {"failure": "timing failed"} if timed.returncode else json.loads(timed.stdout.splitlines()[-1])
            return row | ({"verified": checked.result().returncode == 0} if checked else {})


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
    todo = {problem: find(args.kernelbench, problem) for problem in args.problems if problem not in done}
    with tempfile.TemporaryDirectory() as scratch, concurrent.futures.ThreadPoolExecutor(args.jobs) as pool:
        folder = args.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        rows = [pool.submit(measure, problem, path, folder, args.verify) for problem, path in todo.items()]
        for finished in concurrent.futures.as_completed(rows):
            line = json.dumps(finished.result() | {"side_by_side": min(args.jobs, len(todo))})
            print(line, flush=True)
            with args.results.open("a") as results:
                results.write(line + "\n")


if __name__ == "__main__":
    main()
