"""Runs plain torch.compile from empty caches, in a process that the runner times. A Request is its argument."""

import contextlib
import sys
import time
from typing import Any
from unittest import mock

import msgspec

from kopt.spec import SpecRef, as_calls


class Request(msgspec.Struct, frozen=True):
    spec: SpecRef
    options: dict[str, Any]


def compile_model(request: Request) -> float:
    """Returns the busy seconds before the compiling began. Only the tuner's measurements take the device's lock.

    `kopt.workers.device.using` would also bring in kopt's quicker tuning, which torch.compile lacks.
    """
    import torch  # here, since a build's time includes its imports too

    from kopt.capture.spec_loader import load_spec
    from kopt.workers.device import lock_for

    spec = load_spec(request.spec, seed=0)
    call, lock = as_calls(spec.inputs)[0], lock_for(torch.device(request.spec.device or "cuda"))
    load_s = time.thread_time()
    from torch._inductor.runtime.benchmarking import benchmarker

    measure = benchmarker.benchmark_gpu

    def in_turn(*args: Any, **kwargs: Any) -> Any:
        with lock.held():
            return measure(*args, **kwargs)

    with torch.no_grad(), mock.patch.object(benchmarker, "benchmark_gpu", in_turn):
        compiled = torch.compile(spec.model, options=request.options)
        for _ in range(3):  # CUDA graphs warm up, record, then replay
            compiled(*call.args, **call.kwargs)
    return load_s


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        seconds = compile_model(msgspec.json.decode(sys.argv[1], type=Request))
    print(seconds)
