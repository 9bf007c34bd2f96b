"""A product and its ReLU or tanh-GELU as one cuBLASLt call."""

import math
from collections import defaultdict
from collections.abc import Iterator

from kopt.graph.ir import Arg, Ref
from kopt.rules import chains
from kopt.rules.draft import Draft, Role
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.matmul import groups, passes
from kopt.rules.matmul.groups import Group
from kopt.rules.pointwise import only_moves

# Coefficients by the powers of x, of tanh-GELU's own tanh, and of relu(x). Equal polynomials are equal functions.
_Polynomial = dict[tuple[int, int, int], float]
_ONE, _X = (0, 0, 0), (1, 0, 0)
_INNER: _Polynomial = {_X: math.sqrt(2 / math.pi), (3, 0, 0): 0.044715 * math.sqrt(2 / math.pi)}
_GELU: _Polynomial = {_X: 0.5, (1, 1, 0): 0.5}
_RELU: _Polynomial = {(0, 0, 1): 1.0}
_MOST_TERMS = 8


def library_activation(graph: RuleGraph) -> Iterator[Draft]:
    for linear in groups.products(graph) if graph.environment.device == "cuda" else ():
        _, m, n, k = linear.sizes(graph)
        if m <= groups.THIN_ROWS or min(n, k) < 2 or linear.right not in graph.weight_only:
            continue
        chain, result = chains.after(graph, [linear.node]), graph.tensor(linear.node)
        for last, value in reversed(_polynomials(graph, linear.node, chain).items()):
            # On a CPU the same op computes the exact GELU.
            gelu = _equal(value, _GELU) and result.device == "cuda"
            if not (gelu or _equal(value, _RELU)) or graph.tensor(last).dtype != result.dtype:
                continue
            group = Group((linear,), tuple(i for i in chain if i <= last))
            if region := group.region(graph):
                yield _draft(region, group.inside(region), gelu, passes.ends(graph, last))
                break


def _polynomials(graph: RuleGraph, start: int, chain: list[int]) -> dict[int, _Polynomial]:
    """The chain's nodes as polynomials in node `start`, as far as they are any."""
    known: dict[int, _Polynomial] = {start: {_X: 1.0}}

    def read(arg: Arg) -> _Polynomial | None:
        return known.get(arg.node) if isinstance(arg, Ref) else {_ONE: arg} if isinstance(arg, int | float) else None

    for number in chain:
        node = graph.nodes[number]
        if only_moves(graph, number):
            exact = graph.tensor(number).dtype in ("float32", graph.tensor(start).dtype)
            value = read(node.args[0]) if exact else None
        else:
            operands = [x for x in map(read, node.args) if x is not None]
            value = _apply(node.name, node.kwargs, *operands) if 0 < len(node.args) == len(operands) < 3 else None
        if value is None or len(value) > _MOST_TERMS:
            break
        known[number] = value
    return known


def _apply(name: str, options: dict[str, Arg], a: _Polynomial, b: _Polynomial | None = None) -> _Polynomial | None:
    if name == "gelu":
        return _GELU if options == {"approximate": "tanh"} and _equal(a, {_X: 1.0}) else None
    if options:
        return None
    if b is None:
        if name == "tanh" and _equal(a, _INNER):
            return {(0, 1, 0): 1.0}
        return _RELU if name == "relu" and _equal(a, {_X: 1.0}) else None
    if name == "add":
        return {powers: a.get(powers, 0) + b.get(powers, 0) for powers in a | b}
    if name == "div" and list(b) == [_ONE] and b[_ONE]:
        return _times(a, {_ONE: 1 / b[_ONE]})
    if name == "pow" and b in ({_ONE: 2}, {_ONE: 3}):
        return _times(_times(a, a), a if b[_ONE] == 3 else {_ONE: 1})
    return _times(a, b) if name == "mul" else None


def _times(a: _Polynomial, b: _Polynomial) -> _Polynomial:
    product: _Polynomial = defaultdict(float)
    for p, x in a.items():
        for q, y in b.items():
            product[p[0] + q[0], p[1] + q[1], p[2] + q[2]] += x * y
    return dict(product)


def _equal(a: _Polynomial, b: _Polynomial) -> bool:
    """To within one float32 rounding of each coefficient, which is all that a kernel keeps of it."""
    return a.keys() == b.keys() and all(math.isclose(a[powers], b[powers], rel_tol=2**-24) for powers in a)


def _draft(region: Region, group: Group, gelu: bool, saves_pass: bool) -> Draft:
    (linear,), (_, (n,), _) = group.linears, group.sizes(region)
    left, right = region.variable(linear.left), region.variable(linear.right)
    # cuBLASLt is used only with a contiguous vector for a bias.
    bias = groups.zeros(right, n) if linear.bias is None else groups.vector(region, linear.bias, n)
    return Draft(
        region,
        f"{group.describe(region)}: {'tanh-GELU' if gelu else 'ReLU'} inside cuBLASLt",
        beats_floor=saves_pass,
        role=Role.PRODUCT,
        prepare=[region.replay([linear.right, linear.bias]), f"bias = {bias}"],
        prepared=[right, "bias"],
        run=[
            f"outs = [torch.ops.aten._addmm_activation.default(bias, {left}, {right}, use_gelu={gelu})]",
            groups.returned(region, group),
        ],
    )
