"""Seconds to a model's first answer in a new process with empty caches: eager, torch.compile, and a bundle.

    kopt build benchmarks/models.py:bert --precompile -o bert.kopt
    python -m benchmarks.serving.cold_start bert.kopt benchmarks/models.py:bert

The clock runs from when the model and its inputs exist until the answer is there, and includes importing kopt.
"""

import argparse
import contextlib
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from typing import Any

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("spec", help="file.py:factory")
    parser.add_argument("--arg", action="append", default=[], metavar="KEY=JSON", help="An argument of the factory.")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS[:4])
    parser.add_argument("--one", choices=WAYS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(json.dumps(first_answer(options)))
        return
    seconds = {}
    with tempfile.TemporaryDirectory(prefix="kopt-cold-") as folder:
        for way in options.ways:
            root = os.path.join(folder, "compile" if way == "warm" else way)
            os.makedirs(root, exist_ok=True)
            # Inductor keeps its C++ headers under TMPDIR, wherever its cache is.
            caches = {
                "TORCHINDUCTOR_CACHE_DIR": f"{root}/inductor",
                "TRITON_CACHE_DIR": f"{root}/triton",
                "TMPDIR": root,
            }
            command = [sys.executable, "-m", "benchmarks.serving.cold_start", *sys.argv[1:], "--one", way]
            done = subprocess.run(command, env=os.environ | caches, stdout=subprocess.PIPE, text=True, check=True)
            print(line := done.stdout.splitlines()[-1], flush=True)
            seconds[way] = json.loads(line)["seconds"]
    if {"precompiled", "compile"} <= seconds.keys():
        print(f"Precompiled takes {seconds['precompiled'] / seconds['compile']:.2f} of torch.compile's time.")


def first_answer(options: argparse.Namespace) -> dict[str, Any]:
    import torch

    import kopt
    from kopt.spec import as_calls

    spec, bundle = _spec(options), kopt.inspect(options.bundle)
    call, way = as_calls(spec.inputs)[0], options.one
    finish = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    finish()
    start, start_cpu = time.perf_counter(), cpu_seconds()
    fast = spec.model
    if way in ("compile", "warm"):
        fast = torch.compile(fast, **bundle.stitch.compile)
    elif way != "eager":
        fast = kopt.load(fast, options.bundle, strict=True, sha256=bundle.sha256 if way == "precompiled" else None)
    with torch.no_grad(), (spec.context or contextlib.nullcontext)():
        fast(*call.args, **call.kwargs)
    finish()
    row = {"way": way, "seconds": round(time.perf_counter() - start, 2), "cpu": round(cpu_seconds() - start_cpu, 2)}
    row |= {
        "torch": torch.__version__,
        "device": torch.cuda.get_device_name() if torch.cuda.is_initialized() else "CPU",
    }
    return row | ({"status": json.loads(kopt.status(fast).to_json())} if way in ("precompiled", "source") else {})


def _spec(options: argparse.Namespace) -> Any:
    """Not through kopt's loader, which would import the compiler before the clock starts."""
    import runpy

    import kopt

    path, _, name = options.spec.rpartition(":")
    arguments = {key: _value(text) for key, _, text in (one.partition("=") for one in options.arg)}
    made = runpy.run_path(path)[name](**arguments)
    return kopt.Spec(*made) if isinstance(made, tuple) else made


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def cpu_seconds() -> float:
    """With those of the compilers that have ended, which a busy machine changes less than it does the clock."""
    usage = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(one.ru_utime + one.ru_stime for one in usage)


if __name__ == "__main__":
    main()
