"""The marks on tensors by which Dynamo learns that a size varies, or that an address does not."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch._dynamo
import torch.compiler.config
from torch import fx

_LEFT_BY_GRAPHS = ("_dynamo_weak_dynamic_indices", "_dynamo_propagated_dynamic_indices")


@contextlib.contextmanager
def dynamic_axes(tensor: torch.Tensor, axes: Sequence[int]) -> Iterator[None]:
    """What Dynamo compiles inside the block leaves these sizes open. The tensor keeps no mark."""
    with mock.patch.dict(vars(tensor), _dynamo_weak_dynamic_indices=set()):
        torch._dynamo.maybe_mark_dynamic(tensor, list(axes))
        yield


@contextlib.contextmanager
def unmarked(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Inside the block, the tensors lack the marks that the graph which made them has left."""
    with contextlib.ExitStack() as stack:
        for marks in map(vars, tensors):
            stack.callback(marks.update, {name: marks.pop(name) for name in _LEFT_BY_GRAPHS if name in marks})
        yield


def with_static_caches(backend: Callable[..., Any]) -> Callable[..., Any]:
    """A CUDA graph may write only to inputs that stay in place, as those of a static cache do.

    transformers says so when it allocates the cache, but not if that happens inside a graph. Layers that a step only
    reads, as for cross-attention, stay in place too, or each step would copy them.
    """

    def compile_graph(module: fx.GraphModule, inputs: list[Any]) -> Any:
        nodes = module.graph.find_nodes(op="placeholder")
        written = {role for node in nodes if (role := _role(node)) and node.meta["example_value"]._version}
        marked = [position for position, node in enumerate(nodes) if _role(node) in written]
        for position in marked:
            nodes[position].meta.setdefault("tensor_dict", {}).setdefault("_dynamo_static_input_type", "unguarded")
        # The key of AOTAutograd's cache leaves the marks out, so it would return code that was compiled without them.
        config: Any = torch.compiler.config
        with config.patch(cache_key_tag=config.cache_key_tag + f" static {marked}" * bool(marked)):
            return backend(module, inputs)

    return compile_graph


def _role(node: fx.Node) -> tuple[str, str] | None:
    """For a tensor inside an object: which object, and the attribute's name. A cache's layers have the same roles."""
    owner, is_attribute, path = getattr(getattr(node, "_dynamo_source", None), "name", "").partition("].")
    is_tensor = isinstance(node.meta.get("example_value"), torch.Tensor)
    return (owner, path.rpartition(".")[2]) if is_attribute and is_tensor else None
