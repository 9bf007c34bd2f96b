"""`kopt.warmup`."""

from typing import Any

import torch

from kopt.errors import IncompatibleBundle
from kopt.runtime.load import server_of
from kopt.runtime.loaded import Loaded
from kopt.runtime.snapshot import Snapshot
from kopt.runtime.status import Status
from kopt.spec import as_calls

_CUDA_GRAPH_CALLS = 3  # they warm up, record, then replay


def warmup(fast: Loaded, inputs: Any) -> Status:
    """Compiles now, by calling the model on `inputs` without gradients. Under `strict`, a miss raises.

    A call within the bundle's bounds is also made at other sizes, enough to compile for them all. What a call
    writes to its arguments, such as a KV cache, is undone after it.
    """
    server = server_of(fast)
    for given in as_calls(inputs):
        call_range = server.range_of(given.args, given.kwargs)
        for call in [resized for _, resized in call_range.spread(given)] if call_range else [given]:
            arguments = Snapshot(None, call, spill=True)
            for _ in range(_CUDA_GRAPH_CALLS if server.uses_cuda_graphs else 1):
                try:
                    with torch.no_grad():
                        fast(*call.args, **call.kwargs)
                finally:
                    arguments.restore()
                if fast._kopt_options.strict and server.last_miss:
                    raise IncompatibleBundle(server.last_miss)
    return server.status()
