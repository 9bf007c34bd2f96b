"""One BERT bundle under traffic of every size, from four threads, with a weight swap midway.

python -m benchmarks.traffic [--calls 10000] [--layers 12] [--bundle bert.kopt]
"""

import argparse
import concurrent.futures
import copy
import json
import os
import random
import resource
import time
from typing import Any

import torch
import transformers

import kopt

THREADS, PHASES = 4, 10
TOLERANCE = 1e-3  # of outputs near 1. The gates judge rounding; this finds stale weights, wrong sizes and races.


def inputs(batch: int, length: int, device: torch.device) -> dict[str, torch.Tensor]:
    mask = torch.arange(length, device=device) < torch.randint(1, length + 1, (batch, 1), device=device)
    return {"input_ids": torch.randint(1000, (batch, length), device=device), "attention_mask": mask.long()}


def memory_mb(device: torch.device) -> dict[str, float]:
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    gpu = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
    return {"host_peak": round(host / 1e6, 1), "gpu": round(gpu / 1e6, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"calls": 10_000, "layers": 12, "width": 768, "batch": 64, "length": 512}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--check-every", type=int, default=1, help="compare one call in this many with eager")
    parser.add_argument("--bundle", default="bert.kopt", help="built if it does not exist")
    args = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    shape = {"hidden_size": args.width, "intermediate_size": 4 * args.width, "num_attention_heads": args.width // 64}
    with device:
        model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=args.layers, **shape)).eval()
    sizes = {
        0: torch.export.Dim("batch", min=1, max=args.batch),
        1: torch.export.Dim("length", min=16, max=args.length),
    }
    example = inputs(max(2, args.batch // 4), max(16, args.length // 4), device)
    if not os.path.exists(args.bundle):
        kopt.build(model, example, args.bundle, dynamic_shapes=[sizes, sizes])
    fast = kopt.load(model, args.bundle, strict=True, on_miss="raise")
    before = kopt.warmup(fast, example).calls

    @torch.no_grad()
    def error(number: int) -> float:
        rng = random.Random(number)
        given = inputs(rng.randint(1, args.batch), rng.randint(16, args.length), device)
        found = fast(**given).last_hidden_state
        if number % args.check_every:
            return 0.0
        return float((found - model(**given).last_hidden_state).abs().nan_to_num(torch.inf).max())

    errors: list[float] = []
    memory, start = [], time.monotonic()
    with torch.compiler.set_stance("fail_on_recompile"), concurrent.futures.ThreadPoolExecutor(THREADS) as threads:
        for phase in range(PHASES):
            if phase == PHASES // 2:  # between phases, calls are drained
                tuned = copy.deepcopy(model.state_dict())
                model.load_state_dict({name: x + 0.01 * torch.randn_like(x) for name, x in tuned.items()}, assign=True)
                del tuned
                kopt.refresh(fast)
            errors += threads.map(error, range(phase, args.calls, PHASES))
            memory.append(memory_mb(device))
    status = kopt.status(fast)
    row: dict[str, Any] = {
        "device": torch.cuda.get_device_name() if device.type == "cuda" else "CPU",
        "replacements": len(status.applied),
        "calls": {path: count - before[path] for path, count in status.calls.items()},
        "checked": len(range(0, args.calls, args.check_every)),
        "wrong": sum(one > TOLERANCE for one in errors),
        "largest_error": max(errors),
        "memory_mb": memory,
        "seconds": round(time.monotonic() - start, 1),
    }
    print(json.dumps(row))


if __name__ == "__main__":
    main()
