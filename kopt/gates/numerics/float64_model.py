"""Runs a whole model in float64, one graph at a time. Between graphs its tensors keep their own dtypes."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from kopt._torch.serving.dynamo import OpenSizes, compile_isolated
from kopt._torch.serving.tensors import storage_id
from kopt._torch.serving.tracing import FunctionalGraph, autocast_off
from kopt.gates.numerics.float64 import WIDER, Float64, conform, widen
from kopt.graph import tensors
from kopt.graph.eager import eagerly
from kopt.graph.symbolic import at_sizes_of


class Float64Model:
    """Each tensor that leaves a graph has a float64 twin, which later graphs and the final comparison use.

    A twin mirrors a whole storage, so that views find it, and counts only where it still rounds to the tensor's
    value, so that writes between graphs are seen. With `sizes`, one trace serves a whole range.
    """

    def __init__(self, model: Callable[..., Any], recurrent: bool = False, sizes: OpenSizes | None = None) -> None:
        self._is_range = sizes is not None
        self._twins: weakref.WeakKeyDictionary[Any, tuple[torch.dtype, Tensor]] = weakref.WeakKeyDictionary()
        self._promote: Callable[[Tensor], Tensor] = widen
        self.read_only: set[int] = set()  # the storages that some graph has taken and not written, as it does a weight
        self._taken: set[str] | None = None
        self.run = compile_isolated(model, self._backend, dynamic=False, sizes=sizes, recurrent=recurrent)

    def start(self, promote: Callable[[Tensor], Tensor] = widen) -> None:
        """Forgets the last run. From now on, `promote` widens the tensors that have no twin."""
        self._twins.clear()
        self._promote = promote

    @contextlib.contextmanager
    def listing(self) -> Iterator[set[str]]:
        """Inside the block, graphs run in their own dtypes, and the set gathers the distinct ones that do."""
        self._taken = set()
        try:
            yield self._taken
        finally:
            self._taken = None

    def twin(self, tensor: Tensor, otherwise: Callable[[Tensor], Tensor] = widen) -> Tensor:
        if tensor.dtype not in WIDER:
            return tensor.clone()
        dtype, mirror = self._twins.get(tensor.untyped_storage(), (None, tensor))
        if dtype != tensor.dtype:
            return otherwise(tensor)
        twin = _view(mirror, tensor)
        return twin.where(twin.to(dtype) == tensor, tensor)

    def _remember(self, tensor: Tensor, twin: Tensor) -> None:
        if tensor.dtype not in WIDER or twin.dtype != WIDER[tensor.dtype] or not tensor.numel():
            return
        storage = tensor.untyped_storage()
        dtype, mirror = self._twins.get(storage, (None, twin))
        if dtype != tensor.dtype:
            mirror = twin.new_zeros(storage.nbytes() // tensor.itemsize)
            self._twins[storage] = tensor.dtype, mirror
        tensors.fill(_view(mirror, tensor), twin.expand(tensor.shape))

    def _backend(self, module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        traced = FunctionalGraph(module, inputs)  # a reference must not rely on what kopt spells out

        @functools.lru_cache(maxsize=4)
        def sized(*sizes: int | None) -> fx.GraphModule:
            return at_sizes_of(traced.module, sizes)

        def run(*args: Any) -> list[Any]:
            if self._taken is not None:
                self._taken.add(traced.module.code + repr([x.shape for x in args if isinstance(x, Tensor)]))
                with torch.no_grad(), autocast_off():
                    return list(eagerly(traced.module)(*args))
            graph = sized(*(x if isinstance(x, int) else None for x in args)) if self._is_range else traced.module
            results: Any = graph.graph.output_node().args[0]
            likes = [node.meta.get("val") if isinstance(node, fx.Node) else None for node in results]
            interpreter = Float64(graph, lambda tensor: self.twin(tensor, self._promote))
            wide = interpreter(*args)
            taken = {storage_id(x) for x in args if tensors.is_plain(x)}
            self.read_only |= taken - {storage_id(tensor) for tensor, _ in interpreter.writes}
            outputs = [
                interpreter.given[node] if node in interpreter.given else conform(value, like)
                for node, value, like in zip(results, wide, likes, strict=True)
            ]
            for tensor, twin in (*interpreter.writes, *zip(outputs, wide, strict=True)):
                if isinstance(tensor, Tensor) and tensor is not twin:
                    self._remember(tensor, twin)
            return outputs

        return traced.bind(run)


def _view(mirror: Tensor, tensor: Tensor) -> Tensor:
    return mirror.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
