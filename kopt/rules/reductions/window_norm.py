"""A layer norm whose rows are then rolled, padded or cut into windows, as in Swin, in one pass."""

from collections.abc import Iterator

from kopt.graph.ir import Ref
from kopt.graph.open_sizes import node_varies, varies
from kopt.rules.draft import Call, Draft
from kopt.rules.hardware import tilings
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.patterns import Argument, Op, Value
from kopt.rules.pointwise import FLOATS, only_moves
from kopt.rules.reductions.axes import steps
from kopt.rules.reductions.fused import first_result
from kopt.rules.shapes import any_first, integers, power_of_two

_NORM = Op("aten.native_layer_norm.default", Value("x"), Argument("shape"))
_LEAST_ELEMENTS = 2**19  # below this, the launch that it saves is not worth a trial
_LONGEST, _MOST_ROWS = 4096, 2**30


def window_norm(graph: RuleGraph) -> Iterator[Draft]:
    for match in _NORM.find(graph):
        x, value = graph.tensor(match["x"]), first_result(graph, match.root)
        large = x.numel >= (_LEAST_ELEMENTS if graph.environment.device == "cuda" else 1)
        if value is None or not large or x.dtype not in FLOATS or match["shape"] != x.shape[-1:]:
            continue
        length, moves = x.shape[-1], _moves(graph, value)
        found = steps(x, (x.numel // length, length))
        if not moves or not found or found[1] != 1 or varies(found, length) or length > _LONGEST:
            continue
        nodes = [match.root, value, *moves]
        if graph.tensor(moves[-1]).numel // length < _MOST_ROWS and (region := graph.region(nodes)):
            yield _draft(region, *map(region.inner, nodes))


def _moves(graph: RuleGraph, value: int) -> list[int]:
    """The ops that move its rows whole, as far as the last copy. Empty if they leave the rows in order."""
    moves: list[int] = []
    while (user := graph.only_user(moves[-1] if moves else value)) is not None and _keeps_rows(graph, user):
        moves.append(user)
    while moves and graph.nodes[moves[-1]].kind == "view":
        moves.pop()
    return moves if any(_reorders(graph, i) for i in moves) else []


def _keeps_rows(graph: RuleGraph, number: int) -> bool:
    node = graph.nodes[number]
    if node.kind == "fixed" or node.tensor is None:
        return False
    given = graph.tensor(graph.operand(number)).shape
    if node.tensor.shape[-1:] != given[-1:]:
        return False
    last = (-1, len(given) - 1)
    if node.name == "permute":
        return integers(node.args[1])[-1] in last
    if node.name in ("transpose", "roll"):
        dims = integers(node.kwargs.get("dims")) + tuple(dim for dim in node.args[1:] if isinstance(dim, int))
        return bool(dims) and not any(dim in last for dim in dims)
    if node.name == "constant_pad_nd":
        return not any(integers(node.args[1])[:2]) and not node.kwargs.get("value")
    return only_moves(graph, number)


def _reorders(graph: RuleGraph, number: int) -> bool:
    node = graph.nodes[number]
    return any(integers(node.args[1])) if node.name == "constant_pad_nd" else not only_moves(graph, number)


def _draft(region: Region, norm: int, value: int, *moves: int) -> Draft:
    x, _, *vectors, eps = region.nodes[norm].args
    given, result = region.tensor(value), region.tensor(moves[-1])
    length, block = given.shape[-1], power_of_two(given.shape[-1])
    sizes = [(max(1, size // block), block, 4) for size in (2048, 4096)]
    draft = Draft(
        region,
        f"norm over {length} elements, with its rows moved in the same pass",
        kernels=["reductions.kernels.windows"],
        configs=tilings("LANES BLOCK WARPS", *sizes),
    )
    # The same ops move the rows' numbers. Those count from 1, so that padding is none of them.
    table = [f"rows = torch.arange(1, {given.numel // length + 1}, dtype=torch.int32, device={given.device!r})"]
    table.append(f"rows = rows.view({(*given.shape[:-1], 1)})")
    for i in moves:
        if only_moves(region, i):
            table.append(f"rows = rows.reshape({(*region.tensor(i).shape[:-1], 1)})")
        else:
            table.append("rows = " + region.call(i, lambda x: "rows" if isinstance(x, Ref) else region.literal(x)))
    table.append("rows = rows.flatten() - 1")
    if any(map(node_varies, region.nodes)):
        draft.run += table
    else:
        draft.prepare += table
        draft.prepared.append("rows")
    tables = [arg.node if isinstance(arg, Ref) else None for arg in vectors]
    names = ["None" if i is None else f"{region.variable(i)}.contiguous()" for i in tables]
    arguments = [f"{region.literal(x)}.view(-1, {length})", "rows", *names, eps, f"torch.{result.dtype}", "**config"]
    draft.run += [region.replay(tables), Call("window_norm", arguments, "y"), f"return y.view{any_first(result.shape)}"]
    return draft
