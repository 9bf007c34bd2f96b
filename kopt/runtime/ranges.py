"""Calls over a range of sizes: knowing one, making one of any size, and compiling for them all."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from kopt._torch.serving.ops import tree_map_only
from kopt._torch.serving.symbolic_shapes import dynamic_axes
from kopt._torch.serving.tracing import FunctionalGraph
from kopt.bundle.schema import Argument, Bound, TensorType
from kopt.bundle.sizes import Sizes, evaluate, samples, sizes_of, within
from kopt.graph.symbolic import Symbolic
from kopt.runtime.signature import arguments_of, leaves_of
from kopt.spec import Call


class CallRange:
    """The calls that fit a pattern of arguments, with its named dimensions within their bounds."""

    def __init__(self, pattern: tuple[Argument, ...], bounds: tuple[Bound, ...]) -> None:
        self.pattern, self.bounds = pattern, bounds
        self._compiling: Call | None = None  # Dynamo compiles one frame at a time

    def covers(self, arguments: Sequence[Argument]) -> bool:
        sizes = sizes_of(self.pattern, arguments)
        return sizes is not None and within(self.bounds, sizes)

    def sizes(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Sizes | None:
        return sizes_of(self.pattern, arguments_of(args, kwargs))

    def spread(self, call: Call) -> Iterator[tuple[Sizes, Call]]:
        """A covered call, and then the same at the other sizes that are gated."""
        for sizes in samples(self.bounds, self.sizes(call.args, call.kwargs) or {}):
            yield sizes, self.resized(call, sizes)

    def resized(self, call: Call, sizes: Sizes) -> Call:
        """The call with its tensors cut short or repeated, which keeps token ids and masks valid."""
        swaps = {}
        for tensor, wanted in self._open(call):
            shape, stride = ([evaluate(x, sizes) for x in group] for group in (wanted.shape, wanted.stride))
            if list(tensor.shape) != shape:
                values = tensor.detach()
                for axis in _axes(wanted):
                    places = torch.arange(shape[axis], device=tensor.device) % tensor.shape[axis]
                    values = values.index_select(axis, places)
                swaps[id(tensor)] = values.new_empty_strided(shape, stride).copy_(values)
        args, kwargs = tree_map_only(torch.Tensor, lambda x: swaps.get(id(x), x), (call.args, call.kwargs))
        return Call(*args, **kwargs)

    @contextlib.contextmanager
    def compiling(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[None]:
        """Inside the block, Dynamo leaves this call's named dimensions open."""
        with contextlib.ExitStack() as stack:
            self._compiling = Call(*args, **kwargs)
            stack.callback(setattr, self, "_compiling", None)
            for tensor, wanted in self._open(self._compiling):
                stack.enter_context(dynamic_axes(tensor, _axes(wanted)))
            yield

    def symbolic(self, functional: FunctionalGraph, weights: Collection[int]) -> Symbolic | None:
        """None for a graph that follows a break, or has sizes that the call's dimensions do not give."""
        if (call := self._compiling) is None:
            return None
        types = {id(tensor): wanted for tensor, wanted in self._open(call)}
        given = {position: types[id(x)] for position, x in functional.inputs.items() if id(x) in types}
        sizes = self.sizes(call.args, call.kwargs) or {}
        try:
            return Symbolic(functional.module, weights, given, self.bounds, sizes)
        except KeyError:
            return None

    def _open(self, call: Call) -> Iterator[tuple[torch.Tensor, TensorType]]:
        for argument, (_, value) in zip(self.pattern, leaves_of(call.args, call.kwargs), strict=True):
            if argument.tensor and _axes(argument.tensor):
                yield value, argument.tensor


def _axes(tensor: TensorType) -> list[int]:
    return [axis for axis, size in enumerate(tensor.shape) if isinstance(size, str)]
