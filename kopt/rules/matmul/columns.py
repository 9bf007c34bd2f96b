"""Which columns a view holds, whether the model spells it with `split`, `chunk`, `unbind` or a slice."""

from collections.abc import Callable

from kopt.graph.ir import Node, Tensor
from kopt.graph.open_sizes import varies
from kopt.rules.matching import RuleGraph
from kopt.rules.shapes import integers

_FROM_THE_START = ("view", "_unsafe_view", "permute", "transpose", "t", "squeeze", "unsqueeze", "expand", "alias")


def offset(graph: RuleGraph, view: int, origin: int) -> int | None:
    """How many elements after `origin`'s first the view starts. None if it is no view of it, or if that is unknown."""
    total = 0
    while view != origin:
        node, item = graph.nodes[view], 0
        if node.kind != "view":
            return None
        if node.op == "getitem":
            node, (item,) = graph.nodes[graph.operand(view)], integers(node.args[1])
        viewed = graph.tensor(parent := next(node.reads()))
        step = _start(node, item, viewed)
        if step is None or viewed.dtype != graph.tensor(view).dtype:
            return None
        total, view = total + step, parent
    return None if varies(total) else total


def _start(node: Node, item: int, viewed: Tensor) -> int | None:
    if node.name in _FROM_THE_START:
        return 0
    (dim,) = integers(node.args[1] if node.name == "select" else node.kwargs.get("dim")) or (0,)
    match node.name:
        case "select":
            (index,) = integers(node.args[2])
        case "slice":
            (index,) = integers(node.kwargs.get("start")) or (0,)
        case "unbind":
            index = item
        case "split":
            index = item * integers(node.args[1])[0]
        case "split_with_sizes":
            index = sum(integers(node.args[1])[:item])
        case _:
            return None
    size = viewed.shape[dim]
    return (index + size * (index < 0)) * viewed.stride[dim] if -size <= index <= size else None


def columns(graph: RuleGraph, view: int, product: int, pitch: int = 0) -> range | None:
    """From the first to the last column that a view reaches, of a product or of each run of `pitch` columns in it."""
    tensor, n = graph.nodes[view].tensor, pitch or graph.tensor(product).shape[1]
    if tensor is None or (first := offset(graph, view, product)) is None:
        return None
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride, strict=True) if step % n)
    return range(first, first + reach + 1) if first + reach < n and not varies(reach) else None


def views_until(graph: RuleGraph, product: int, ends: Callable[[int], object]) -> list[int]:
    """The product's views in order, but none past one at which they should end."""
    found = [product]
    for number in found:
        found += [] if ends(number) else [user for user in graph.users[number] if graph.nodes[user].kind == "view"]
    return sorted(found[1:])


def halves(graph: RuleGraph, product: int) -> tuple[tuple[int, ...], list[int]]:
    """The views that are the first and the second half of every row, and all views up to them. Else nothing."""
    m, n = graph.tensor(product).shape

    def is_half(view: int) -> bool:
        found = columns(graph, view, product)
        return found in (range(n // 2), range(n // 2, n)) and _has_rows_in_order(graph.tensor(view), m, n)

    views = views_until(graph, product, is_half)
    found = {offset(graph, view, product): view for view in views if is_half(view)}
    return ((found[0], found[n // 2]), views) if n % 2 == 0 and len(found) == 2 else ((), [])


def _has_rows_in_order(half: Tensor, m: int, n: int) -> bool:
    inside = n
    for size, step in reversed(list(zip(half.shape, half.stride, strict=True))[:-1]):
        if size > 1 and step != inside:
            return False
        inside *= size
    return inside == m * n and (half.shape[-1:], half.stride[-1:]) == ((n // 2,), (1,))
