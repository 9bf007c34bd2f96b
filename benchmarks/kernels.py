"""Builds, verifies, loads and times the example kernels, with no LLM.

python -m benchmarks.kernels [NAME...]

Without a GPU the kernels are interpreted, so the speed gate is skipped and no time is reported.
"""

import functools
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click
import torch
import triton

import kopt
from kopt.capture.spec_loader import load_spec
from kopt.profile.timing import Clock, compare, interleave
from kopt.spec import SpecRef
from kopt.workers.device import using

KERNELS = ("matmul", "softmax", "helion_norm")


def measure(name: str, device: torch.device, folder: Path) -> bool:
    """Prints one kernel's results, and returns whether it verified."""
    gpu, path = device.type == "cuda", folder / "kernel.kopt"
    spec = load_spec(SpecRef(f"example:{name}", device=device.type), seed=0)
    start = time.perf_counter()
    built = kopt.build(spec.model, spec.inputs, path, work_dir=str(folder / "work"), speed_gate=gpu)
    seconds = time.perf_counter() - start
    passed = kopt.verify(spec.model, spec.inputs, path, accuracy_only=not gpu).passed
    shipped = None if built.stitch.calls[0].generated else spec.model
    fast = kopt.load(shipped, path, strict=True, on_miss="raise")
    applied = kopt.warmup(fast, spec.inputs).applied
    click.echo(f"{name}: built in {seconds:.0f} s, {'verified' if passed else 'FAILED verification'}")
    click.echo("\n".join(f"  {x.id} {x.config}" for x in built.stitch.replacements if x.id in applied) or "  kept")
    if gpu:
        # Plain torch.compile passes a float to a kernel as float64, which Helion's does not compile with.
        others = {"the original": spec.model} | ({"torch.compile": torch.compile(spec.model)} if shipped else {})
        _time(fast, others, spec.inputs, device)
    return passed


def _time(fast: Callable[..., Any], others: Mapping[str, Any], inputs: tuple[Any, ...], device: torch.device) -> None:
    """Whole calls, host time included."""
    with using(device), torch.no_grad():
        clock, runs = Clock(device), [functools.partial(fn, *inputs) for fn in (fast, *others.values())]
        for run in runs * 3:
            run()
        ours, *theirs = interleave([functools.partial(clock.call_ms, run) for run in runs], seconds=1.0, least=21)
    for label, samples in zip(others, theirs, strict=True):
        timing = compare(samples, ours)
        click.echo(
            f"  {statistics.median(ours):.4f} ms against {statistics.median(samples):.4f} ms for {label}: "
            f"{timing.speedup:.2f}x ({timing.low:.2f} to {timing.high:.2f})"
        )


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(KERNELS))
def main(names: tuple[str, ...]) -> None:
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "No GPU"
    click.echo(f"{card}, torch {torch.__version__}, Triton {triton.__version__}")
    passed = []
    for name in names or KERNELS:
        with tempfile.TemporaryDirectory(prefix="kopt-") as folder:
            try:
                passed.append(measure(name, device, Path(folder)))
            except kopt.KoptError as error:
                click.echo(f"{name}: {error}", err=True)
                passed.append(False)
    raise SystemExit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
