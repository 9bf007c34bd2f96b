"""torch's own CUDA graphs, which it made for one thread, under calls from several."""

import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import fx

from kopt._torch.serving.cuda_graphs import CudaGraphs
from kopt._torch.serving.dynamo import Backend
from kopt._torch.serving.tracing import picker

Boxed = Callable[[list[Any]], Any]
# Given the inputs and their sizes, whether a call may use a graph.
Admits = Callable[[list[Any], object], bool]

# torch 2.11 has these only on the thread that imported it. Later versions make them anew for each thread.
_SHARED = {"tree_manager_containers": {}, "tree_manager_locks": defaultdict[int, Any](threading.Lock)}
_turn = threading.RLock()
_order = functools.cache(CudaGraphs)


def admitting(backend: Backend, rule: Callable[[Sequence[int]], Admits | None]) -> Backend:
    """A call that is not admitted runs the same code without a graph. `rule` gets the positions of a graph's cache."""

    def compile_graph(module: fx.GraphModule, inputs: list[Any]) -> Any:
        from torch._inductor import compile_fx

        with mock.patch.object(compile_fx, "cudagraphify", functools.partial(_graphed, compile_fx.cudagraphify, rule)):
            return backend(module, inputs)

    return compile_graph


def on_any_thread(backend: Backend) -> Backend:
    """cuBLAS and cuDNN set each thread up on first use, which a capture forbids.

    torch warms a size up only on the first thread that meets it. So any other runs it once without a graph.
    """

    def rule(cache: Sequence[int]) -> Admits:
        met, thread = set[object](), threading.local()

        def admits(inputs: list[Any], size: object) -> bool:
            if size in (own := vars(thread).setdefault("sizes", set())):
                return True
            _share_state()
            is_new = size not in met
            own.add(size)
            met.add(size)
            return is_new

        return admits

    return admitting(backend, rule)


@contextlib.contextmanager
def in_turn(device: torch.device | None) -> Iterator[None]:
    """All of torch's graphs share memory. Inside the block, no other thread or stream that takes turns is using it."""
    with _turn:
        if device is None:
            yield
            return
        (order := _order(device)).enter()
        try:
            yield
        finally:
            order.leave()


def _share_state() -> None:
    from torch._inductor import cudagraph_trees

    for name, value in _SHARED.items():
        vars(cudagraph_trees.local).setdefault(name, value)


def _graphed(
    cudagraphify: Callable[..., Boxed],
    rule: Callable[[Sequence[int]], Admits | None],
    code: Boxed,
    static_input_idxs: Sequence[int] = (),
    **options: Any,
) -> Boxed:
    from torch._inductor.utils import align_inputs_from_check_idxs

    graphed = cudagraphify(code, static_input_idxs, **options)
    written = options.get("mutated_input_idxs", ())
    if (admits := rule(sorted({*static_input_idxs} & {*written}))) is None:
        return graphed
    sizes: Callable[[list[Any]], Sequence[Any]] | None = None

    def run(inputs: list[Any]) -> Any:
        nonlocal sizes
        sizes = sizes or picker([i for i, x in enumerate(inputs) if isinstance(x, int)])
        if admits(inputs, tuple(sizes(inputs))):
            return graphed(inputs)
        # The kernels count on the graph's wrapper to align these.
        copied = {i for i, x in enumerate(inputs) if isinstance(x, torch.Tensor)} - {*static_input_idxs}
        return align_inputs_from_check_idxs(code, list(copied), written)(inputs)

    return run
