"""`kopt.warmup`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kopt.bundle.differences import name_of
from kopt.bundle.schema import CoveredCall
from kopt.bundle.sizes import samples
from kopt.errors import IncompatibleBundle, KoptError, UsageError
from kopt.runtime.bundle_choice import device_of
from kopt.runtime.fallback import PlainServer
from kopt.runtime.load import server_of
from kopt.runtime.loaded import Loaded
from kopt.runtime.snapshot import Snapshot
from kopt.runtime.status import Status
from kopt.spec import Call, as_calls, is_workload

_CUDA_GRAPH_CALLS = 3  # they warm up, record, then replay


def warmup(fast: Loaded, inputs: Any = None) -> Status:
    """Compiles now, without gradients. Under `strict`, a miss raises.

    With no `inputs`, it compiles all that the bundle covers. A workload is run, and then the same is done. An example
    call within the bundle's bounds is also made at other sizes, enough to compile for them all. What such a call
    writes to its arguments, such as a KV cache, is undone after it.
    """
    server = server_of(fast)
    if is_workload(inputs):
        with torch.no_grad(), _watching(fast):
            inputs(fast)
    if inputs is None or is_workload(inputs):
        _warm_bundle(fast, all_of_it=inputs is None)
        return server.status()
    for given in as_calls(inputs):
        call_range = server.range_of(given.args, given.kwargs)
        for call in [resized for _, resized in call_range.spread(given)] if call_range else [given]:
            _warm(fast, fast, call, None)
    return server.status()


def _warm_bundle(fast: Loaded, all_of_it: bool) -> None:
    """Unless `all_of_it`, a call that cannot be made up is left to the workload."""
    if isinstance(server := server_of(fast), PlainServer):
        return
    from kopt.runtime.examples import NoExample, in_mode, make_call

    device = device_of(server.owner, server.bundle)
    for covered in server.bundle.stitch.calls:
        router = server.routers[covered.entry]
        for sizes in _sizes(covered):
            try:
                call = make_call(covered, sizes, device)
                with in_mode(covered.example.mode) if covered.example else contextlib.nullcontext():
                    _warm(fast, router, call, router.target)
            except (KoptError, torch.OutOfMemoryError, torch.AcceleratorError):
                raise
            except Exception as error:
                if not all_of_it:
                    break
                why = f"The model fails on made-up inputs, which hold zeros: {str(error)[:200].rstrip('.')}."
                if isinstance(error, NoExample):
                    why = f"The bundle does not say how to make {name_of(str(error))}, or its class is not imported."
                raise UsageError(f"{why} Give kopt.warmup the workload or the example inputs.") from error


def _sizes(covered: CoveredCall) -> list[dict[str, int]]:
    """Those that were gated, since a corner of the bounds may be no valid call."""
    if covered.example and covered.example.sizes:
        return list(covered.example.sizes)
    return samples(covered.bounds, {bound.name: bound.max for bound in covered.bounds})


def _warm(fast: Loaded, run: Callable[..., Any], call: Call, module: Any) -> None:
    """What made-up inputs leave in a `module` that keeps state is undone too."""
    state = Snapshot(module, call, spill=True, parameters=False)
    for _ in range(_CUDA_GRAPH_CALLS if server_of(fast).uses_cuda_graphs else 1):
        try:
            with torch.no_grad(), _watching(fast):
                run(*call.args, **call.kwargs)
        finally:
            state.restore()


@contextlib.contextmanager
def _watching(fast: Loaded) -> Iterator[None]:
    with server_of(fast).fallbacks.collecting() as misses:
        yield
    if misses and fast._kopt_options.strict:
        raise IncompatibleBundle(misses[0])
