"""A product with a matrix that the graph makes diagonal, as a scaling of rows or columns."""

from collections.abc import Iterator

from kopt.bundle.schema import Environment
from kopt.graph.ir import Graph
from kopt.graph.printing import variable
from kopt.graph.regions import Cutter, extract
from kopt.rules import source
from kopt.rules.linear import RESHAPES, Linear, as_linear, only_user
from kopt.rules.proposal import Proposal

_SUMMARY = "product with a diagonal matrix as a scaling"


def propose(cutter: Cutter, environment: Environment) -> Iterator[Proposal]:
    graph = cutter.graph
    for number in range(len(graph.nodes)):
        linear = as_linear(graph, number)
        if linear is None or number in cutter.weight_only or "float" not in graph.tensor(number).dtype:
            continue
        chain = _diagonal(graph, linear.left) or _diagonal(graph, linear.right)
        alone = all(i in cutter.weight_only or only_user(cutter, i) is not None for i in chain)
        if chain and alone and linear.left != linear.right and (site := cutter.cut([*chain, number])):
            yield Proposal("diagonal", site, _write(extract(graph, site)), _SUMMARY, False, beats_floor=True)


def _diagonal(graph: Graph, operand: int) -> list[int]:
    """From `diag_embed` to the operand, through nodes that change only the batch dimensions."""
    node = graph.nodes[operand]
    if node.op == "aten.diag_embed.default":
        return [] if node.kwargs else [operand]
    if node.op not in RESHAPES and node.name not in ("expand", "clone"):
        return []
    read = next(node.reads())
    chain = _diagonal(graph, read)
    return [*chain, operand] if chain and graph.tensor(read).shape[-2:] == graph.tensor(operand).shape[-2:] else []


def _write(region: Graph) -> str:
    linear = as_linear(region, region.outputs[0])
    assert isinstance(linear, Linear)
    on_left = _diagonal(region, linear.left)
    first, *views = on_left or _diagonal(region, linear.right)
    entries, other = next(region.nodes[first].reads()), linear.right if on_left else linear.left
    needed, weight_only = [entries, other, *([] if linear.bias is None else [linear.bias])], region.weight_only()
    prepared = [i for i in dict.fromkeys(needed) if i in weight_only]
    dtype = region.tensor(linear.node).dtype
    run = source.replay(region, [i for i in needed if i not in weight_only])
    run.append(f"d = {variable(region, entries)}" + (".float()" if dtype in ("float16", "bfloat16") else ""))
    for i in views:
        run.append(
            f"d = d.{'expand' if region.nodes[i].name == 'expand' else 'reshape'}({region.tensor(i).shape[:-1]})"
        )
    run.append(f"y = d.unsqueeze({-1 if on_left else -2}) * {variable(region, other)}")
    run += [f"y = y * {linear.alpha!r}"] if linear.alpha != 1 else []
    run += [] if linear.bias is None else [f"y = y.add({variable(region, linear.bias)}, alpha={linear.beta!r})"]
    # The graph multiplies the rest of a column or row by zeros, which make NaN of whatever there is not finite.
    run.append(f"lost = (~{variable(region, other)}.isfinite()).int()")
    run.append(f"y = y.masked_fill(lost.sum({-2 if on_left else -1}, True, dtype=torch.int32) > lost, torch.nan)")
    run.append(f"return y.to(torch.{dtype}).contiguous()")
    parts = source.entry_points(region, source.replay(region, prepared), [variable(region, i) for i in prepared], run)
    return source.module(f"The {_SUMMARY}.", parts)
