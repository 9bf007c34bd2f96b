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

    transformers says so when it allocates the cache, but not if that happens inside a graph.
    """

    def compile_graph(module: fx.GraphModule, inputs: list[Any]) -> Any:
        marked = []
        for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
            is_attribute = "]." in getattr(getattr(node, "_dynamo_source", None), "name", "")
            if is_attribute and isinstance(fake := node.meta.get("example_value"), torch.Tensor) and fake._version:
                node.meta.setdefault("tensor_dict", {}).setdefault("_dynamo_static_input_type", "unguarded")
                marked.append(position)
        # The key of AOTAutograd's cache leaves the marks out, so it would return code that was compiled without them.
        config: Any = torch.compiler.config
        with config.patch(cache_key_tag=config.cache_key_tag + f" static {marked}" * bool(marked)):
            return backend(module, inputs)

    return compile_graph
