"""Builds a bundle for the built-in example, loads it, and times it against torch.compile."""

import statistics
import time
from collections.abc import Callable

import torch

import kopt
from kopt.examples import encoder

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
with torch.device(device):
    model = encoder.Model(*encoder.get_init_inputs()).eval()
    inputs = tuple(encoder.get_inputs())

kopt.build(model, inputs, "encoder.kopt")
fast = kopt.load(model, "encoder.kopt")
print("Replacements in use:", ", ".join(kopt.warmup(fast, inputs).applied) or "none")


def median_ms(fn: Callable[..., torch.Tensor]) -> float:
    samples = []
    for _ in range(30):
        start = time.perf_counter()
        fn(*inputs).cpu()  # the copy waits for the GPU
        samples.append((time.perf_counter() - start) * 1e3)
    return statistics.median(samples)


with torch.no_grad():
    before, after = median_ms(torch.compile(model)), median_ms(fast)
print(f"On {device}: torch.compile {before:.2f} ms, kopt {after:.2f} ms, {before / after:.2f}x")
