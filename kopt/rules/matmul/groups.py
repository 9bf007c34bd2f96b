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
from kopt.rules.matmul import columns, permuted
from kopt.rules.pointwise import is_cast, keeps_order, only_moves
from kopt.rules.shapes import any_first

HALVES = ("float16", "bfloat16")
# Up to this many rows, a product's time is that of reading its weight.
THIN_ROWS = 32
_MOST_SIBLINGS = 3
_MOST_SIZE = 2**30  # row and column numbers are 32-bit, and offsets 64-bit


class Operand(Struct, frozen=True):
    """A product's weight and bias, or some columns of them."""

    linear: Linear
    part: range | None = None

    def weight(self, region: Region) -> str:
        """As [K, N]."""
        return region.variable(self.linear.right) + self._slice(self.linear.sizes(region)[3])

    def bias(self, region: Region) -> str | None:
        if self.linear.bias is None:
            return None
        return vector(region, self.linear.bias, self.linear.sizes(region)[2]) + self._slice(1)

    def _slice(self, depth: int) -> str:
        """It is copied only if it would not start on 16 bytes."""
        part = self.part
        return f"[..., {part.start}:{part.stop}]" + ".clone()" * bool(part.start * depth % 8) if part else ""


class Group(Struct, frozen=True):
    """Products of one left operand. With a `chain` they have one result, its last node; else each is a result.

    Where one weight holds both of a gated pair, the chain starts at the product's `halves`, two of its `views`.
    A `cat` takes the chain's place as the result.
    """

    linears: tuple[Linear, ...]
    chain: tuple[int, ...] = ()
    halves: tuple[int, ...] = ()
    views: tuple[int, ...] = ()
    cat: int | None = None

    @property
    def values(self) -> tuple[int, ...]:
        return tuple(linear.node for linear in self.linears)

    @property
    def results(self) -> tuple[int, ...]:
        return (self.cat,) if self.cat else self.chain[-1:] or self.values

    @property
    def gated(self) -> bool:
        return len(self.results) < len(self.halves or self.linears)

    def sizes(self, graph: RuleGraph) -> tuple[int, list[int], int]:
        """M, each product's N, and K."""
        m, k = graph.tensor(self.linears[0].left).shape
        return m, [graph.tensor(value).shape[-1] for value in self.halves or self.values], k

    def operands(self, graph: RuleGraph) -> list["Operand"]:
        """One for each N."""
        if not self.halves:
            return [Operand(linear) for linear in self.linears]
        n = graph.tensor(self.halves[0]).shape[-1]
        return [Operand(self.linears[0], part) for part in (range(n), range(n, 2 * n))]

    def describe(self, graph: RuleGraph) -> str:
        m, widths, k = self.sizes(graph)
        fused = ", gated" if self.gated else ", with its epilogue" if self.chain else ""
        fused += ", into its place in a cat" * bool(self.cat)
        return f"{graph.tensor(self.values[0]).dtype} {m}x{k} @ {k}x{'+'.join(map(str, widths))}{fused}"

    def region(self, graph: RuleGraph, upstream: Sequence[int] = ()) -> Region | None:
        """With these nodes too. None if something else needs a value that the launch would not store."""
        before = leads(graph, self.linears, bool(upstream))
        return graph.region([*upstream, *before, *self.values, *self.views, *self.chain, *self.results], self.results)

    def inside(self, region: Region) -> "Group":
        """By the region's node numbers."""
        inner = (as_linear(region, region.inner(value)) for value in self.values)
        chain, halves, views = (tuple(map(region.inner, nodes)) for nodes in (self.chain, self.halves, self.views))
        return Group(tuple(filter(None, inner)), chain, halves, views, self.cat and region.inner(self.cat))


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


def leads(graph: RuleGraph, siblings: Sequence[Linear], whole: bool = False) -> list[int]:
    """The reshapes and casts that show the left operands to be one value. Unless `whole`, none that all share."""
    paths = [lead_in(graph, linear.left)[:-1] for linear in siblings]
    return [i for path in paths for i in path if whole or not all(i in other for other in paths)]


def families(graph: RuleGraph, found: Sequence[Linear]) -> list[list[Linear]]:
    """The products by their left operand."""
    by_left = defaultdict(list)
    for linear in found:
        *path, origin = lead_in(graph, linear.left)
        casts = tuple(graph.tensor(i).dtype for i in path if is_cast(graph, i))
        key = (origin, casts, graph.tensor(linear.left).shape) if linear.right in graph.weight_only else linear.node
        by_left[key].append(linear)
    return list(by_left.values())


def groups(graph: RuleGraph, found: Sequence[Linear], merges: Callable[[Linear], bool]) -> Iterator[Group]:
    """Puts each product in one group. Siblings that do not gate each other share one only if `merges` says so."""
    for family in families(graph, found):
        for linear in list(family):
            if halved := _halved(graph, linear):
                family.remove(linear)
                yield halved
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


def _halved(graph: RuleGraph, linear: Linear) -> Group | None:
    """A gated pair in one weight. Unless that lies as `nn.Linear`'s does, a live call would have to copy its halves."""
    halves, views = columns.halves(graph, linear.node)
    if not halves or not (graph.environment.frozen or graph.tensor(linear.right).stride[0] == 1):
        return None
    group = Group((linear,), _epilogue(graph, halves), halves, tuple(views))
    reads = {read for i in group.chain for read in graph.nodes[i].reads()}
    alone = reads.intersection((linear.node, *views)) == set(halves)
    return group if alone and group.region(graph) else None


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
    values = group.halves or (group.values if group.gated else group.values[:1])
    return emitter.emit(region, name, values, (group.chain or values)[-1], (m, widths[0]))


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


def biases(region: Region, operands: Sequence[Operand]) -> Code:
    """Prepares `bias0` and so on, with zeros for a product that has none. Nothing, if none has any."""
    given = [x.linear.bias for x in operands if x.linear.bias is not None]
    code = Code(prepare=[region.replay(given)])
    for i, operand in enumerate(operands if given else ()):
        code.keep(f"bias{i}", operand.bias(region) or zeros(region.variable(given[0]), operand.linear.sizes(region)[2]))
    return code


def zeros(like: str, n: int) -> str:
    """Unlike `new_zeros`, it reads no weight, so a live model makes it only once."""
    return f"torch.zeros({n}, dtype={like}.dtype, device={like}.device)"


def turned(region: Region, group: Group) -> bool:
    """Whether the weights lie as [K, N], as GPT-2's do, in rows that start on 16 bytes."""
    weights = [region.tensor(linear.right) for linear in group.linears]
    aligned = all(x.stride == (x.shape[1], 1) and x.shape[1] % 8 == 0 and x.shape[0] % 8 == 0 for x in weights)
    return aligned and not group.halves


def returned(region: Region, group: Group) -> str:
    """The statement that returns the list `outs` of matrices in the results' shapes."""
    if (permute := permuted.find(region, group.chain)) is not None:
        return f"return outs[0].{permuted.view(region, permute)}"
    shapes = (region.tensor(result).shape for result in group.results)
    return "return " + ", ".join(f"outs[{i}].view({any_first(shape)})" for i, shape in enumerate(shapes))
