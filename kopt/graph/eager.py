"""Running an ATen graph op by op, with the layouts that it was traced with. Only a build needs this."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from kopt._torch.serving.symbolic_shapes import evaluator, symbol_of
from kopt.graph.tensors import fill


class Eager(fx.Interpreter):
    """A real view may give a dimension of size 1 another stride than its traced one did.

    That stride decides whether a batch of one image counts as channels-last, and the graph holds only the copies that
    the traced layouts needed.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.ambiguous = set(filter(_is_ambiguous, module.graph.nodes))

    def __call__(self, *args: Any) -> Any:
        given = zip(self.graph.find_nodes(op="placeholder"), args, strict=True)
        self._value = evaluator({symbol_of(node.meta.get("val")): arg for node, arg in given})
        try:
            return self.run(*args)
        finally:
            del self.env, self._value  # which hold tensors

    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        return self.as_traced(node, value) if node in self.ambiguous else value

    def as_traced(self, node: fx.Node, value: Tensor) -> Tensor:
        """It is copied only if a library has chosen another layout than the trace foresaw."""
        try:
            strides = list(map(self._value, node.meta["val"].stride()))
        except KeyError:  # they depend on values, as after a boolean mask, so the trace assumed nothing of them
            return value
        if all(n == 1 or own == traced for n, own, traced in zip(value.shape, value.stride(), strides, strict=True)):
            return value.as_strided(value.shape, strides)
        fill(made := value.new_empty_strided(value.shape, strides), value)
        return made


def eagerly(module: fx.GraphModule) -> Callable[..., Any]:
    """The module itself is quicker, where it will do."""
    return eager if (eager := Eager(module)).ambiguous else module


def _is_ambiguous(node: fx.Node) -> bool:
    traced = node.meta.get("val")
    if not (getattr(node.target, "is_view", False) and isinstance(traced, Tensor) and traced.dim() in (4, 5)):
        return False
    return _is_one(traced.stride(1)) and any(map(_is_one, traced.shape))


def _is_one(number: Any) -> bool:
    """Comparing a symbolic one would add a guard."""
    return isinstance(number, int) and number == 1
