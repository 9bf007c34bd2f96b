"""One BERT bundle under traffic of every size, from four threads, with a weight swap midway."""

import concurrent.futures
import itertools
import json
import os
import random
import sys
import time
from pathlib import Path
from typing import Any

import click
import torch
import transformers

import kopt
from kopt.workers.device import lock_for, using

THREADS, PHASES = 4, 10
TOLERANCE = 1e-3  # of outputs near 1. The gates judge rounding; this finds stale weights, wrong sizes and races.


def inputs(batch: int, length: int, device: torch.device) -> dict[str, torch.Tensor]:
    mask = torch.arange(length, device=device) < torch.randint(1, length + 1, (batch, 1), device=device)
    return {"input_ids": torch.randint(1000, (batch, length), device=device), "attention_mask": mask.long()}


def request_sizes(count: int, batch: int, length: int) -> list[tuple[int, int]]:
    """The four corners, then sizes that are as often doubled as halved."""
    rng = random.Random(0)
    drawn = [(round(batch ** rng.random()), round(16 * (length / 16) ** rng.random())) for _ in range(count - 4)]
    return [*itertools.product((1, batch), (16, length)), *drawn]


def memory_mb(device: torch.device) -> dict[str, float]:
    host = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    gpu = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
    return {"host": round(host / 1e6, 1), "gpu": round(gpu / 1e6, 1)}


@click.command(help=__doc__)
@click.option("--calls", default=10_000)
@click.option("--layers", default=12)
@click.option("--width", default=768)
@click.option("--batch", default=64, help="The largest.")
@click.option("--length", default=512, help="The largest.")
@click.option("--requests", "distinct", default=400, help="Distinct ones, each with eager's answer.")
@click.option("--bundle", default="bert.kopt", help="Built if it does not exist.")
@click.option("--no-speed-gate", is_flag=True, help="So that replacements serve every size.")
def main(
    calls: int, layers: int, width: int, batch: int, length: int, distinct: int, bundle: str, no_speed_gate: bool
) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 64}
    torch.manual_seed(0)
    with device:
        model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=layers, **shape)).eval()
    sizes = {0: torch.export.Dim("batch", min=1, max=batch), 1: torch.export.Dim("length", min=16, max=length)}
    example = inputs(max(2, batch // 4), max(16, length // 4), device)
    if not os.path.exists(bundle):
        kopt.build(model, example, bundle, dynamic_shapes=[sizes, sizes], speed_gate=not no_speed_gate)
    fast = kopt.load(model, bundle, strict=True, on_miss="raise")
    with using(device):
        before = kopt.warmup(fast, example).calls
    requests = [inputs(*size, device) for size in request_sizes(distinct, batch, length)]
    answers: list[torch.Tensor] = []

    @torch.no_grad()
    def error(number: int) -> float:
        at = random.Random(number).randrange(len(requests)) if number >= len(requests) else number
        return float((fast(**requests[at]).last_hidden_state - answers[at]).abs().nan_to_num(torch.inf).max())

    errors: list[float] = []
    memory, swap_changes = [], 0.0
    with (
        lock_for(device).held(),
        torch.no_grad(),
        torch.compiler.set_stance("fail_on_recompile"),
        concurrent.futures.ThreadPoolExecutor(THREADS) as threads,
    ):
        start = time.monotonic()
        for phase in range(PHASES):
            if phase == PHASES // 2:  # between phases, calls are drained
                tuned = {name: x + 0.01 * torch.randn_like(x) for name, x in model.state_dict().items()}
                model.load_state_dict(tuned, assign=True)
                del tuned
                kopt.refresh(fast)
                swap_changes = float((model(**requests[0]).last_hidden_state - answers[0]).abs().max())
            if phase in (0, PHASES // 2):
                answers[:] = [model(**request).last_hidden_state for request in requests]
            errors += threads.map(error, range(phase, calls, PHASES))
            memory.append(memory_mb(device))
            so_far = f"{len(errors)} calls in {time.monotonic() - start:.0f} s, largest error {max(errors):.2g}"
            print(f"{so_far}, MB in use {memory[-1]}", file=sys.stderr, flush=True)
    status = kopt.status(fast)
    row: dict[str, Any] = {
        "device": torch.cuda.get_device_name() if device.type == "cuda" else "CPU",
        "replacements": len(status.applied),
        "calls": {path: count - before[path] for path, count in status.calls.items()},
        "shapes": len({request["input_ids"].shape for request in requests}),
        "swap_changes": swap_changes,
        "wrong": sum(one > TOLERANCE for one in errors),
        "largest_error": max(errors),
        "memory_mb": memory,
        "seconds": round(time.monotonic() - start, 1),
    }
    print(json.dumps(row))


if __name__ == "__main__":
    main()
