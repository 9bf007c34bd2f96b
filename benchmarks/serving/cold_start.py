"""Seconds to a model's first answer in a new process with empty caches: eager, torch.compile, and a bundle.

    kopt build benchmarks/models.py:bert --precompile -o bert.kopt
    python -m benchmarks.serving.cold_start bert.kopt benchmarks/models.py:bert

The clock runs from when the model and its inputs exist until the answer is there, and includes importing kopt.
"""

import contextlib
import json
import multiprocessing
import os
import resource
import runpy
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import click

import kopt
from kopt.spec import as_calls

# `source` is the same bundle with no pin, so that its precompiled part is not read. `warm` reuses `compile`'s caches.
WAYS = ("eager", "precompiled", "compile", "warm", "source")


def narrow_bert(layers: int = 12, device: str = "cpu") -> tuple[Any, tuple[Any]]:
    """BERT's graph at a width where the host is all that counts."""
    import torch
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 1000}
    with torch.device(device):
        model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=layers, **sizes))
        return model.eval(), (torch.randint(1000, (2, 16)),)


def cpu_seconds() -> float:
    """With those of the compilers that have ended, which a busy machine changes less than it does the clock."""
    usage = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(one.ru_utime + one.ru_stime for one in usage)


def first_answer(way: str, path: str, factory: str) -> dict[str, Any]:
    import torch

    # Not through kopt's loader, which would import the compiler before the clock starts.
    file, _, name = factory.rpartition(":")
    made = runpy.run_path(file)[name]()
    spec, bundle = kopt.Spec(*made) if isinstance(made, tuple) else made, kopt.inspect(path)
    call, on_gpu = as_calls(spec.inputs)[0], torch.cuda.is_initialized()
    finish = torch.cuda.synchronize if on_gpu else lambda: None
    finish()
    start, start_cpu = time.perf_counter(), cpu_seconds()
    fast: Any = spec.model
    if way in ("compile", "warm"):
        fast = torch.compile(fast, **bundle.stitch.compile)
    elif way != "eager":
        fast = kopt.load(fast, path, strict=True, sha256=bundle.sha256 if way == "precompiled" else None)
    with torch.no_grad(), (spec.context or contextlib.nullcontext)():
        fast(*call.args, **call.kwargs)
    finish()
    row = {"way": way, "seconds": round(time.perf_counter() - start, 2), "cpu": round(cpu_seconds() - start_cpu, 2)}
    row |= {"torch": str(torch.__version__), "device": torch.cuda.get_device_name() if on_gpu else "CPU"}
    return row | ({"status": json.loads(kopt.status(fast).to_json())} if way in ("precompiled", "source") else {})


@click.command(help=__doc__)
@click.argument("bundle")
@click.argument("factory", metavar="FILE.py:FACTORY")
@click.option("--way", "ways", multiple=True, type=click.Choice(WAYS), default=WAYS[:4])
def main(bundle: str, factory: str, ways: tuple[str, ...]) -> None:
    with tempfile.TemporaryDirectory(prefix="kopt-cold-") as folder:
        for way in ways:
            root = os.path.join(folder, "compile" if way == "warm" else way)
            os.makedirs(root, exist_ok=True)
            # Inductor keeps its C++ headers under TMPDIR, wherever its cache is.
            os.environ.update(
                TORCHINDUCTOR_CACHE_DIR=f"{root}/inductor", TRITON_CACHE_DIR=f"{root}/triton", TMPDIR=root
            )
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                click.echo(json.dumps(process.submit(first_answer, way, bundle, factory).result()))


if __name__ == "__main__":
    main()
