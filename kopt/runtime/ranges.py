"""Calls over a range of sizes: knowing one, making one of any size, and compiling for them all."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from kopt._torch.serving import marks, symbolic_shapes
from kopt._torch.serving.dynamo import Backend
from kopt._torch.serving.tracing import FunctionalGraph, stand_ins
from kopt.bundle.schema import Argument, Bound, TensorType
from kopt.bundle.sizes import Sizes, covered_sizes, evaluate, samples, sizes_of, terms
from kopt.graph.symbolic import Symbolic
from kopt.runtime.resizing import resized
from kopt.runtime.signature import arguments_of, leaves_of
from kopt.spec import Call


class FixedSizes:
    """For a call with none open. Its tensors may come from a range's graph, which marks its outputs as dynamic."""

    @contextlib.contextmanager
    def compiling(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[None]:
        with marks.unmarked(x for _, x, _ in leaves_of(args, kwargs) if isinstance(x, torch.Tensor)):
            yield

    def guarded(self, backend: Backend) -> Backend:
        return backend


class CallRange(FixedSizes):
    """The calls that fit a pattern of arguments, with its named dimensions within their bounds."""

    def __init__(self, pattern: tuple[Argument, ...], bounds: tuple[Bound, ...]) -> None:
        self.pattern, self.bounds = pattern, bounds
        self._numbers = {one.path: one.size for one in pattern if one.size}
        self._compiling: Call | None = None  # Dynamo compiles one frame at a time

    def covers(self, arguments: Sequence[Argument]) -> bool:
        return covered_sizes(self.pattern, self.bounds, arguments) is not None

    def sizes(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Sizes | None:
        return sizes_of(self.pattern, arguments_of(args, kwargs))

    def spread(self, call: Call) -> Iterator[tuple[Sizes, Call]]:
        """A covered call, and then the same at the other sizes that are gated."""
        for sizes in samples(self.bounds, self.sizes(call.args, call.kwargs) or {}):
            yield sizes, resized(call, self.pattern, sizes)

    @contextlib.contextmanager
    def compiling(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[None]:
        """Inside the block, Dynamo leaves this call's named dimensions open. Routing has not seen all of the call."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(super().compiling(args, kwargs))
            if self.covers(arguments_of(args, kwargs)):
                self._compiling = Call(*args, **kwargs)
                stack.callback(setattr, self, "_compiling", None)
                for tensor, wanted, _ in self._open(self._compiling):
                    stack.enter_context(marks.dynamic_axes(tensor, _axes(wanted)))
                # As with a tensor's size, 1 gets a graph of its own.
                numbers = [path for path, x, _ in leaves_of(args, kwargs) if path in self._numbers and x > 1]
                stack.enter_context(symbolic_shapes.dynamic_numbers(numbers))
            yield

    def guarded(self, backend: Backend) -> Backend:
        """The backend, with guards on the sizes that routing does not read, such as those of a cache's later layers."""

        def compile_graph(module: fx.GraphModule, inputs: list[Any]) -> Any:
            if self._compiling:
                self._guard(self._compiling, module, inputs)
            return backend(module, inputs)

        return compile_graph

    def symbolic(self, functional: FunctionalGraph, weights: Collection[int]) -> Symbolic | None:
        """None for a graph that follows a break, or has sizes that the call's dimensions do not give."""
        if (call := self._compiling) is None:
            return None
        types = {id(tensor): wanted for tensor, wanted, _ in self._open(call)}
        given = {position: types[id(x)] for position, x in functional.inputs.items() if id(x) in types}
        numbers = symbolic_shapes.numbers_among(functional.fakes, self._numbers)
        sizes = self.sizes(call.args, call.kwargs) or {}
        try:
            return Symbolic(functional.module, weights, given, numbers, self.bounds, sizes)
        except KeyError:
            return None

    def _guard(self, call: Call, module: fx.GraphModule, inputs: Sequence[Any]) -> None:
        fakes = dict(zip(map(id, inputs), stand_ins(module), strict=True))
        routed, strides = list[tuple[Any, str]](), list[tuple[Any, str]]()
        unread = symbolic_shapes.numbers_among(list(fakes.values()), self._numbers)
        for tensor, wanted, inner in self._open(call):
            for axis in _axes(wanted) if id(tensor) in fakes else ():
                (unread if inner else routed).append((fakes[id(tensor)].shape[axis], str(wanted.shape[axis])))
            if inner and id(tensor) in fakes:
                strides += symbolic_shapes.free_strides(fakes[id(tensor)], wanted.stride)
        named = {meaning: size for size, meaning in reversed((*routed, *unread, *strides))}
        least, most = ({b.name: getattr(b, end) for b in self.bounds} for end in ("min", "max"))
        for size, meaning in (*unread, *strides):
            if isinstance(size, torch.SymInt):
                known = all(name in named for _, names in terms(meaning) for name in names)
                same = evaluate(meaning, named) if known else named[meaning]
                symbolic_shapes.state_size(size, same, max(evaluate(meaning, least), 2), evaluate(meaning, most))

    def _open(self, call: Call) -> Iterator[tuple[torch.Tensor, TensorType, bool]]:
        """Each tensor that varies, its type, and whether it lies inside an object."""
        values = {path: value for path, value, _ in leaves_of(call.args, call.kwargs)}
        for argument in self.pattern:
            if argument.tensor and _axes(argument.tensor):
                yield values[argument.path], argument.tensor, argument.inner


def _axes(tensor: TensorType) -> list[int]:
    """Where only strides vary, as in a window cut from a longer cache, Dynamo needs an open size to leave them open."""
    named = [axis for axis, size in enumerate(tensor.shape) if isinstance(size, str)]
    if named or not any(isinstance(step, str) for step in tensor.stride):
        return named
    return [axis for axis, size in enumerate(tensor.shape) if size != 1][-1:]
