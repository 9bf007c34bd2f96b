"""The products that one launch can compute: one with its epilogue, a gated pair, or siblings side by side."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from msgspec import Struct

from kopt.graph.open_sizes import varies
from kopt.rules import chains, emitter
from kopt.rules.draft import Code, Hook
from kopt.rules.linear import Linear, as_linear, linears
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.matmul import permuted
from kopt.rules.pointwise import is_cast, keeps_order, only_moves
from kopt.rules.shapes import any_first

HALVES = ("float16", "bfloat16")
# Up to this many rows, a product's time is that of reading its weight.
THIN_ROWS = 32
_MOST_SIBLINGS = 3
_MOST_SIZE = 2**30  # row and column numbers are 32-bit, and offsets 64-bit


class Group(Struct, frozen=True):
    """Products of one left operand. With a `chain` they have one result, its last node; else each is a result."""

    linears: tuple[Linear, ...]
    chain: tuple[int, ...] = ()

    @property
    def values(self) -> tuple[int, ...]:
        return tuple(linear.node for linear in self.linears)

    @property
    def results(self) -> tuple[int, ...]:
        return self.chain[-1:] or self.values

    @property
    def gated(self) -> bool:
        return len(self.results) < len(self.linears)

    def sizes(self, graph: RuleGraph) -> tuple[int, list[int], int]:
        """M, each product's N, and K."""
        m, k = graph.tensor(self.linears[0].left).shape
        return m, [graph.tensor(value).shape[1] for value in self.values], k

    def describe(self, graph: RuleGraph) -> str:
        m, widths, k = self.sizes(graph)
        fused = ", gated" if self.gated else ", with its epilogue" if self.chain else ""
        return f"{graph.tensor(self.values[0]).dtype} {m}x{k} @ {k}x{'+'.join(map(str, widths))}{fused}"

    def region(self, graph: RuleGraph, upstream: Sequence[int] = ()) -> Region | None:
        """With these nodes too. None if something else needs a value that the launch would not store."""
        shared = len(self.linears) > 1 or upstream
        leads = [i for linear in self.linears for i in lead_in(graph, linear.left)[:-1]] if shared else []
        return graph.region([*upstream, *leads, *self.values, *self.chain], self.results)

    def inside(self, region: Region) -> "Group":
        """By the region's node numbers."""
        inner = (as_linear(region, region.inner(value)) for value in self.values)
        return Group(tuple(filter(None, inner)), tuple(map(region.inner, self.chain)))


def products(graph: RuleGraph) -> Iterator[Linear]:
    """Each left @ right + bias that may run on tensor cores, where a bias is a weight with one value a column."""
    dtypes = (*HALVES, "float32") if graph.environment.precision["matmul"] == "tf32" else HALVES
    for linear in linears(graph) if graph.gpu.arch >= 80 else ():
        result, sizes, bias = graph.tensor(linear.node), linear.sizes(graph), linear.bias
        plain = len(result.shape) == 2 and linear.alpha == 1 and not graph.are_weights(linear.left)
        by_column = bias is None or (linear.beta == 1 and graph.tensor(bias).shape[:-1] in ((), (1,)))
        fits = result.dtype in dtypes and max(sizes) < _MOST_SIZE and not varies(sizes[2:])
        if plain and by_column and graph.are_weights(bias) and fits:
            yield linear


def layers_in_16_bits(graph: RuleGraph) -> list[Linear]:
    """The products with a 16-bit weight."""
    return [x for x in products(graph) if graph.tensor(x.node).dtype in HALVES and graph.are_weights(x.right)]


def lead_in(graph: RuleGraph, number: int) -> list[int]:
    """This node and those before it, back through reshapes and casts. Last is the value that they all hold."""
    found = [number]
    while only_moves(graph, found[-1]):
        found.append(graph.operand(found[-1]))
    return found


def groups(graph: RuleGraph, found: Sequence[Linear], merges: Callable[[Linear], bool]) -> Iterator[Group]:
    """Puts each product in one group. Siblings that do not gate each other share one only if `merges` says so."""
    families = defaultdict(list)
    for linear in found:
        *leads, origin = lead_in(graph, linear.left)
        casts = tuple(graph.tensor(i).dtype for i in leads if is_cast(graph, i))
        key = (origin, casts, graph.tensor(linear.left).shape) if linear.right in graph.weight_only else linear.node
        families[key].append(linear)
    for family in families.values():
        for pair in list(itertools.pairwise(family)):
            if all(x in family for x in pair) and len({linear.sizes(graph) for linear in pair}) == 1:
                group = Group(pair, _epilogue(graph, [linear.node for linear in pair]))
                if group.chain and group.region(graph):
                    family = [linear for linear in family if linear not in pair]
                    yield group
        for start in range(0, len(family), _MOST_SIBLINGS):
            group = Group(tuple(family[start : start + _MOST_SIBLINGS]))
            if len(group.linears) > 1 and all(map(merges, group.linears)) and group.region(graph):
                yield group
                continue
            for linear in group.linears:
                fused = Group((linear,), _epilogue(graph, [linear.node]))
                yield fused if fused.region(graph) else Group((linear,))


def _epilogue(graph: RuleGraph, values: Sequence[int]) -> tuple[int, ...]:
    """A last cast to float32 is left out: it would double the bytes stored, and may be the start of a norm."""
    chain = chains.after(graph, values)
    if chain and is_cast(graph, chain[-1]) and graph.tensor(chain[-1]).dtype == "float32":
        chain.pop()
        while chain and keeps_order(graph, chain[-1]):
            chain.pop()
    return tuple(chain if chain or len(values) > 1 else permuted.chain_after(graph, values[0]))


def hook(region: Region, group: Group, name: str = "epilogue") -> Hook:
    if (permute := permuted.find(region, group.chain)) is not None:
        return permuted.hook(region, name, permute, group.results[0])
    m, widths, _ = group.sizes(region)
    values = group.values if group.gated else group.values[:1]
    return emitter.emit(region, name, values, group.results[0], (m, widths[0]))


def vector(region: Region, number: int, length: int) -> str:
    """A node's value as a contiguous vector. Nothing is copied if it is one."""
    return f"{region.variable(number)}.reshape(-1).expand({length}).contiguous()"


def vectors(region: Region, wanted: Mapping[str, tuple[int | None, int]]) -> Code:
    """Prepares a vector for each name that has a node. Each comes with its length."""
    code = Code()
    for name, (number, length) in wanted.items():
        if number is not None:
            code.prepare.append(region.replay([number]))
            code.keep(name, vector(region, number, length))
    return code


def biases(region: Region, group: Group) -> Code:
    """Prepares `bias0` and so on, with zeros for a product that has none. Nothing, if none has any."""
    pairs = zip(group.linears, group.sizes(region)[1], strict=True)
    wanted = {f"bias{i}": (linear.bias, n) for i, (linear, n) in enumerate(pairs)}
    code = vectors(region, wanted)
    for name, (number, n) in wanted.items():
        if number is None and code.prepared:
            code.keep(name, zeros(code.prepared[0], n))
    return code


def zeros(like: str, n: int) -> str:
    """Unlike `new_zeros`, it reads no weight, so a live model makes it only once."""
    return f"torch.zeros({n}, dtype={like}.dtype, device={like}.device)"


def turned(region: Region, group: Group) -> bool:
    """Whether the weights lie as [K, N], as GPT-2's do, in rows that start on 16 bytes."""
    weights = [region.tensor(linear.right) for linear in group.linears]
    return all(x.stride == (x.shape[1], 1) and x.shape[1] % 8 == 0 and x.shape[0] % 8 == 0 for x in weights)


def returned(region: Region, group: Group) -> str:
    """The statement that returns the list `outs` of matrices in the results' shapes."""
    if (permute := permuted.find(region, group.chain)) is not None:
        return f"return outs[0].{permuted.view(region, permute)}"
    shapes = (region.tensor(result).shape for result in group.results)
    return "return " + ", ".join(f"outs[{i}].view({any_first(shape)})" for i, shape in enumerate(shapes))
