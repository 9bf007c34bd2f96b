"""Steps that write a cache, under torch's own CUDA graphs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.compiler.config
from torch import fx
from torch._dynamo.source import get_local_source_name

from kopt._torch.serving.dynamo import Backend
from kopt._torch.serving.graph_trees import Admits, admitting

MOST_MOVES = 128  # the graphs that torch may record of one step, beyond one for each size


def writes_argument(module: fx.GraphModule) -> bool:
    """For a graph of Dynamo's. After a graph break, an argument cannot be told from another local variable."""
    written = filter(_is_written, module.graph.find_nodes(op="placeholder"))
    return any(get_local_source_name(node._dynamo_source) not in (None, "model") for node in written)


def with_static_caches(backend: Backend) -> Backend:
    """A CUDA graph may write only to inputs that stay in place, as those of a static cache do.

    transformers says so when it allocates the cache, but not if that happens inside a graph. Layers that a step only
    reads, as for cross-attention, stay in place too, or each step would copy them.
    """

    def compile_graph(module: fx.GraphModule, inputs: list[Any]) -> Any:
        nodes = module.graph.find_nodes(op="placeholder")
        written = {role for node in nodes if (role := _role(node)) and _is_written(node)}
        marked = [position for position, node in enumerate(nodes) if _role(node) in written]
        for position in marked:
            nodes[position].meta.setdefault("tensor_dict", {}).setdefault("_dynamo_static_input_type", "unguarded")
        # The key of AOTAutograd's cache leaves the marks out, so it would return code that was compiled without them.
        config: Any = torch.compiler.config
        with config.patch(cache_key_tag=config.cache_key_tag + f" static {marked}" * bool(marked)):
            return backend(module, inputs)

    return compile_graph


def with_bounded_graphs(backend: Backend, on_limit: Callable[[], None]) -> Backend:
    """torch records a step again for a cache at new addresses, and never drops a graph.

    Past the limit, a step on such a cache runs without one, and calls `on_limit`.
    """

    def rule(cache: Sequence[int]) -> Admits | None:
        sizes, places = set[object](), set[int]()

        def admits(inputs: list[Any], size: object) -> bool:
            sizes.add(size)
            place = hash((size, *[inputs[i].data_ptr() for i in cache]))
            if fits := place in places or len(places) < len(sizes) + MOST_MOVES:
                places.add(place)
            else:
                on_limit()
            return fits

        return admits if cache else None

    return admitting(backend, rule)


def _is_written(node: fx.Node) -> bool:
    return isinstance(fake := node.meta.get("example_value"), torch.Tensor) and bool(fake._version)


def _role(node: fx.Node) -> tuple[str, str] | None:
    """For a tensor inside an object: which object, and the attribute's name. A cache's layers have the same roles."""
    owner, is_attribute, path = getattr(getattr(node, "_dynamo_source", None), "name", "").partition("].")
    is_tensor = isinstance(node.meta.get("example_value"), torch.Tensor)
    return (owner, path.rpartition(".")[2]) if is_attribute and is_tensor else None
