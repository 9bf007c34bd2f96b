"""How a cold build's time grows with a RoBERTa's layer count, apart from compiling the whole model.

Each depth is built in a new process with empty caches, one after another. Candidates and blocks are compiled in
workers, so what the model's own process spends in Dynamo, Inductor and Triton is the whole model's compiling. Waits for
other users of the GPU are left out.
"""

import contextlib
import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import click

import kopt
from benchmarks.serving_set import roberta
from benchmarks.speed.kernels import covered
from benchmarks.speed.machine import describe
from benchmarks.speed.processes import BusyClock
from benchmarks.speed.sets import VARIANTS
from kopt._torch.building.compiler_hooks import around_compiler

Span = tuple[float, float]


@contextlib.contextmanager
def compilations() -> Iterator[list[Span]]:
    """When this process compiles during a build, which is when it lets go of the device. The spans may nest."""
    spans: list[Span] = []

    def around(compiling: Callable[[], Any], timing: Callable[[], Any]) -> contextlib.AbstractContextManager[None]:
        @contextlib.contextmanager
        def timed() -> Iterator[None]:
            with compiling():
                start = time.monotonic()
                try:
                    yield
                finally:
                    spans.append((start, time.monotonic()))

        return around_compiler(timed, timing)

    with mock.patch("kopt.workers.device.around_compiler", around):
        yield spans


def build(layers: int, device: str, tiny: bool, folder: str) -> tuple[int, Span, list[Span]]:
    """The number of replacements, when the build ran, and when it compiled."""
    spec, options = roberta(device, tiny, layers), VARIANTS["bf16"].options | {"triton.cudagraphs": device == "cuda"}
    start = time.monotonic()
    with compilations() as spans:
        built = kopt.build(spec.model, spec.inputs, f"{folder}/a.kopt", compile={"options": options}, work_dir=folder)
    return len(built.stitch.replacements), (start, time.monotonic()), spans


def time_build(layers: int, device: str, tiny: bool, folder: str) -> dict[str, Any]:
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
        BusyClock(process.submit(os.getpid).result()).running() as clock,
    ):
        replacements, whole, spans = process.submit(build, layers, device, tiny, folder).result()
    total, compiling = (covered([(clock.seconds(a), clock.seconds(b)) for a, b in some]) for some in ([whole], spans))
    seconds = {"build_s": round(total, 1), "compiling_s": round(compiling, 1), "rest_s": round(total - compiling, 1)}
    return {"layers": layers, "replacements": replacements} | seconds


@click.command(help=__doc__)
@click.argument("depths", type=click.IntRange(1), nargs=-1, required=True)
@click.option("--device", type=click.Choice(["cuda", "cpu"]), default="cuda")
@click.option("--tiny", is_flag=True, help="Shrink the model, to try the benchmark on a CPU.")
def main(depths: tuple[int, ...], device: str, tiny: bool) -> None:
    machine, rows = describe(device, None)[0], []
    for layers in depths:
        with tempfile.TemporaryDirectory(prefix="kopt-depth-") as folder:
            os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{folder}/inductor", TRITON_CACHE_DIR=f"{folder}/triton")
            rows.append(row := time_build(layers, device, tiny, folder))
        growth = round(row["rest_s"] / rows[0]["rest_s"], 2)
        click.echo(json.dumps({"device": machine.card, "torch": machine.torch} | row | {"growth": growth}))


if __name__ == "__main__":
    main()
