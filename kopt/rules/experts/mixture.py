"""Recognising a mixture of experts, from the sum over each token's experts back to the `topk` that chose them.

It has two spellings. One sorts the pairs of a token and an expert, and takes two `_grouped_mm`s. The other gathers a
copy of the weights for each pair, and takes two `bmm`s.
"""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from kopt.graph.ir import Ref
from kopt.rules.chains import is_pointwise
from kopt.rules.experts.indices import CHOSEN, ENDS, ORDER, SORTED, UNSORTED, Behind, count_of
from kopt.rules.matching import RuleGraph
from kopt.rules.patterns import Either, Match, Number, Op, Pattern, Several, Value
from kopt.rules.pointwise import FLOATS, is_cast

_SUM = Op("aten.sum.dim_IntList", Value("parts"), Either((1,), (-2,)))
_BARE = Behind(Value("bare"))
_WEIGHTED = Op("aten.mul.Tensor", Value("rows"), Value("shares"), commutative=True)
_GATHERED = Op("index", Value("weight"), Several(CHOSEN))
_BATCHED = Either(Op("aten.bmm.default", _GATHERED, Value("left")), Op("aten.bmm.default", Value("left"), _GATHERED))
_HALF = Op("getitem", Op("split", Value("whole"), Number("width")), Number("half"))
_SLICE = Op("slice", Value("whole"))
_TOKEN = Either(
    Op("floor_divide", ORDER, Number("top")), Op("div", ORDER, Number("top"), keywords={"rounding_mode": "floor"})
)


class Product(Struct, frozen=True):
    """`node` is each pair's row of `left` times its expert's `weight`, which is [E, K, N] if `turned`, or [E, N, K]."""

    node: int
    left: int
    weight: int
    turned: bool
    bias: int | None


class Mixture(Struct, frozen=True):
    """result[T, H] = the sum of shares[T, top] * down(inner) over each token's chosen[T, top] experts.

    `inner` is a pointwise function of the `parts` of up(x). With a `gate` they are two: "halves", or "interleaved".
    Whatever else lies between `starts` and the result only moves rows, or chooses experts and their shares.
    """

    x: int
    topk: int
    chosen: int
    shares: int
    up: Product
    gate: str
    parts: tuple[int, ...]
    down: Product
    total: int
    result: int
    starts: tuple[int, ...]


def mixtures(graph: RuleGraph) -> Iterator[Mixture]:
    if any(node.name == "topk" for node in graph.nodes):
        for total in _SUM.find(graph):
            parts = graph.tensor(total["parts"])
            if len(parts.shape) == 3 and parts.numel and (found := _Reader(graph).mixture(total)):
                yield found


def between(graph: RuleGraph, starts: Iterable[int], end: int) -> set[int]:
    """The nodes on any path from one of `starts` to `end`."""
    reached = set(starts)
    span = range(min(reached), end + 1)
    for i in span:
        reached.update(() if reached.isdisjoint(graph.nodes[i].reads()) else [i])
    needed = {end}
    for i in reversed(span):
        needed.update(graph.nodes[i].reads() if i in needed else ())
    return reached & needed


class _Reader:
    """Walks back from one sum. The names that it has met keep their meaning, so there is one `topk` and one sort."""

    def __init__(self, graph: RuleGraph) -> None:
        self.graph, self.known, self.is_sorted, self.starts = graph, dict[str, int](), False, list[int]()

    def mixture(self, total: Match) -> Mixture | None:
        graph = self.graph
        tokens, top, width = graph.tensor(total["parts"]).shape
        self.known["top"], self.pairs = top, tokens * top
        if (weighted := self._weighted(self._unsorted(total["parts"]), width)) is None:
            return None
        down = self._product(self._unsorted(weighted[0]), width)
        gating = down and self._gating(down.left)
        up = gating and self._product(gating[0], graph.tensor(gating[0]).numel // self.pairs)
        if not (down and gating and up) or (x := self._tokens(up, tokens)) is None:
            return None
        types = {(t.dtype, t.device) for t in map(graph.tensor, (x, up.weight, down.weight, up.node, down.node))}
        topk, chosen, shares, user = self.known["topk"], self.known["chosen"], weighted[1], graph.only_user(total.root)
        floats = all(graph.tensor(i).dtype in FLOATS for i in (x, shares, total.root))
        if len(types) > 1 or not floats or graph.tensor(chosen).numel != self.pairs:
            return None
        result = user if user is not None and is_cast(graph, user) else total.root
        return Mixture(x, topk, chosen, shares, up, *gating[1:], down, total.root, result, (topk, *self.starts))

    def _at(self, pattern: Pattern, number: int) -> Match | None:
        if match := pattern.at(self.graph, number, **self.known):
            self.known |= {name: match[name] for name in ("topk", "chosen", "sort") if match[name] is not None}
        return match

    def _bare(self, number: int) -> int:
        match = _BARE.at(self.graph, number)
        return match["bare"] if match else number

    def _unsorted(self, number: int) -> int:
        """The rows before they were put back in order, if that is what this node does."""
        graph, number = self.graph, self._bare(number)
        if self.is_sorted or not (match := self._at(UNSORTED, number)):
            return number
        positions = [i for i in [match["positions"]] if i is not None]
        if any(graph.tensor(i).shape[:1] != (self.pairs,) for i in (number, match["rows"], *positions)):
            return number
        self.is_sorted = True
        self.starts += positions
        return self._bare(match["rows"])

    def _weighted(self, number: int, width: int) -> tuple[int, int] | None:
        """The rows, and the shares in the order of `topk`."""
        graph, shape = self.graph, self.graph.tensor(number).shape
        for match in _WEIGHTED.matches(graph, Ref(number), Match()):
            shapes = graph.tensor(match["rows"]).shape, graph.tensor(match["shares"]).shape
            if shape[-1:] == (width,) and shapes == (shape, (*shape[:-1], 1)):
                shares = self._bare(match["shares"])
                if not self.is_sorted:
                    return match["rows"], shares
                if found := self._at(Op("index", Value("shares"), Several(ORDER)), shares):
                    fits = graph.tensor(found["shares"]).shape == (self.pairs,)
                    return (match["rows"], self._bare(found["shares"])) if fits else None
        return None

    def _product(self, number: int, width: int) -> Product | None:
        graph, number, bias = self.graph, self._bare(number), None
        biases = Op("index", Value("bias"), Several(SORTED if self.is_sorted else CHOSEN), name="biases")
        if match := self._at(Op("aten.add.Tensor", Value("bare"), biases, commutative=True, keywords={}), number):
            if graph.tensor(match["bare"]).shape != graph.tensor(match["biases"]).shape:
                return None
            number, bias = self._bare(match["bare"]), match["bias"]
        if not (match := self._grouped(number) if self.is_sorted else self._at(_BATCHED, number)):
            return None
        turned = self.is_sorted or graph.nodes[number].args[0] == Ref(match["left"])
        count, weight = count_of(graph, match), graph.tensor(match["weight"]).shape
        if len(weight) != 3 or (weight[0], weight[1 + turned]) != (count, width) or 0 in weight:
            return None
        fits = bias is None or graph.tensor(bias).shape == (count, width)
        fits &= graph.tensor(number).numel == self.pairs * width
        return Product(number, match["left"], match["weight"], turned, bias) if fits else None

    def _grouped(self, number: int) -> Match | None:
        graph, options = self.graph, self.graph.nodes[number].kwargs
        match, ends = Op("_grouped_mm", Value("left"), Value("weight")).at(graph, number), options.get("offs")
        if not (match and isinstance(ends, Ref) and len(options) == 1 and (found := self._at(ENDS, ends.node))):
            return None
        count = count_of(graph, found)
        histogram = {"bins": 100, "min": 0} | graph.nodes[found["histogram"]].kwargs
        fits = histogram == {"bins": count, "min": 0, "max": count - 1} and len(graph.tensor(match["left"]).shape) == 2
        return Match(found.named | match.named) if fits else None

    def _gating(self, inner: int) -> tuple[int, str, tuple[int, ...]] | None:
        """The first product's result, its kind of gate, and the parts of which `inner` is a pointwise function."""
        graph, size = self.graph, self.graph.tensor(inner).numel
        leaves, seen, todo = set[int](), set[int](), [inner]
        while todo:
            if (number := todo.pop()) in seen:
                continue
            seen.add(number)
            node = graph.nodes[number]
            gathers = node.name == "add" and any(graph.nodes[i].name == "index" for i in node.reads())
            guards = node.name == "masked_fill" and self._bare(number) != number
            if gathers or guards or node.name == "getitem" or not is_pointwise(graph, number, size):
                leaves.add(number)
            else:
                todo += node.reads()
        if any(graph.tensor(i).numel != size for i in leaves):
            return None
        width = size // self.pairs
        if len(leaves) == 1:
            return min(leaves), "", tuple(leaves)
        columns = {_columns(graph, i, width): i for i in leaves}
        wholes = {self._bare(found[0]) for found in columns if found}
        for gate, forms in {"halves": [(0, 1), (width, 1)], "interleaved": [(0, 2), (1, 2)]}.items():
            parts = [i for form in forms for found, i in columns.items() if found and found[1:] == form]
            if len(parts) == len(leaves) == 2 and len(wholes) == 1:
                return min(wholes), gate, tuple(parts)
        return None

    def _tokens(self, up: Product, tokens: int) -> int | None:
        """What has a row for each token, where the first product has one for each pair."""
        graph, left, top = self.graph, self._bare(up.left), self.known["top"]
        hidden = graph.tensor(up.left).numel // self.pairs
        if self.is_sorted:
            match = self._at(Op("index", Value("x"), Several(_TOKEN)), left)
            return match["x"] if match and graph.tensor(match["x"]).shape == (tokens, hidden) else None
        if top == 1:
            return up.left
        match = Op("expand", Value("x")).at(graph, left)
        if not match or graph.tensor(match["x"]).shape != (tokens, 1, hidden):
            return None
        self.starts.append(left)
        return match["x"] if graph.tensor(left).shape == (tokens, top, hidden) else None


def _columns(graph: RuleGraph, number: int, width: int) -> tuple[int, int, int] | None:
    """The node whose rows of 2 * width this one takes half of, with the first column and the step."""
    shape = graph.tensor(number).shape
    match = _HALF.at(graph, number, width=width) or _SLICE.at(graph, number)
    if not match or (graph.tensor(match["whole"]).shape, shape[-1]) != ((*shape[:-1], 2 * width), width):
        return None
    if match["half"] is not None:
        return match["whole"], match["half"] * width, 1
    options = graph.nodes[number].kwargs
    first, _, step = slice(options.get("start"), None, options.get("step")).indices(2 * width)
    return match["whole"], first, step
