"""Times plain torch.compile from empty caches. A process of its own: a Request is its argument, and it prints Cold."""

import contextlib
import sys
import time
from typing import Any
from unittest import mock

import msgspec

from benchmarks.speed.rows import Cold
from kopt.spec import SpecRef, as_calls


class Request(msgspec.Struct, frozen=True):
    spec: SpecRef
    options: dict[str, Any]


def time_compile(request: Request) -> Cold:
    """Only the tuner's measurements take the device's lock, and the wait for it is not counted.

    `kopt.workers.device.using` would also bring in kopt's quicker tuning, which torch.compile lacks.
    """
    begun, waited = time.monotonic(), 0.0
    import torch  # here, since a build's time includes its imports too

    from kopt.capture.spec_loader import load_spec
    from kopt.workers.device import lock_for

    spec = load_spec(request.spec, seed=0)
    call, lock = as_calls(spec.inputs)[0], lock_for(torch.device(request.spec.device or "cuda"))
    start = time.monotonic()
    from torch._inductor.runtime.benchmarking import benchmarker

    measure = benchmarker.benchmark_gpu

    def in_turn(*args: Any, **kwargs: Any) -> Any:
        nonlocal waited
        asked = time.monotonic()
        with lock.held():
            waited += time.monotonic() - asked
            return measure(*args, **kwargs)

    with torch.no_grad(), mock.patch.object(benchmarker, "benchmark_gpu", in_turn):
        compiled = torch.compile(spec.model, options=request.options)
        for _ in range(3):  # CUDA graphs warm up, record, then replay
            compiled(*call.args, **call.kwargs)
    return Cold(load_s=round(start - begun, 1), compile_s=round(time.monotonic() - start - waited, 1))


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        cold = time_compile(msgspec.json.decode(sys.argv[1], type=Request))
    print(msgspec.json.encode(cold).decode())
