"""The products that one launch can compute: one with its epilogue, a gated pair, or siblings side by side."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from msgspec import Struct

from kopt.bundle.schema import Environment
from kopt.graph.ir import Graph
from kopt.graph.printing import variable
from kopt.graph.regions import Cutter, Site
from kopt.rules import chains, emitter, source
from kopt.rules.formulas import is_cast, keeps_order
from kopt.rules.hardware import architecture
from kopt.rules.linear import Linear, as_linear
from kopt.rules.matmul import permuted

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

    def sizes(self, graph: Graph) -> tuple[int, list[int], int]:
        """M, each product's N, and K."""
        m, k = graph.tensor(self.linears[0].left).shape
        return m, [graph.tensor(value).shape[1] for value in self.values], k

    def describe(self, graph: Graph) -> str:
        m, widths, k = self.sizes(graph)
        fused = ", gated" if self.gated else ", with its epilogue" if self.chain else ""
        return f"{graph.tensor(self.values[0]).dtype} {m}x{k} @ {k}x{'+'.join(map(str, widths))}{fused}"

    def cut(self, cutter: Cutter, upstream: Sequence[int] = ()) -> Site | None:
        """Its site, with these nodes too; None if something else needs a value that the launch would not store."""
        shared = len(self.linears) > 1 or upstream
        leads = [i for linear in self.linears for i in lead_in(cutter.graph, linear.left)[:-1]] if shared else []
        site = cutter.cut([*upstream, *leads, *self.values, *self.chain])
        return site if site and site.outputs == self.results else None


def products(cutter: Cutter, environment: Environment) -> Iterator[Linear]:
    """Each left @ right + bias that may run on tensor cores, where a bias is a weight with one value a column."""
    graph = cutter.graph
    dtypes = (*HALVES, "float32") if environment.precision["matmul"] == "tf32" else HALVES
    for number in range(len(graph.nodes)) if architecture(environment) >= 80 else ():
        linear = as_linear(graph, number)
        if linear is None or linear.left in cutter.weight_only or linear.alpha != 1:
            continue
        result, sizes = graph.tensor(number), linear.sizes(graph)
        if len(result.shape) != 2 or result.dtype not in dtypes or not 0 < min(sizes) <= max(sizes) < _MOST_SIZE:
            continue
        if linear.bias is None or (
            linear.beta == 1
            and linear.bias in cutter.weight_only
            and graph.tensor(linear.bias).shape[:-1] in ((), (1,))
        ):
            yield linear


def layers_in_16_bits(cutter: Cutter, environment: Environment) -> Iterator[Linear]:
    """The products with a 16-bit weight."""
    for linear in products(cutter, environment):
        if cutter.graph.tensor(linear.node).dtype in HALVES and linear.right in cutter.weight_only:
            yield linear


def lead_in(graph: Graph, number: int) -> list[int]:
    """This node and those before it, back through reshapes and casts. Last is the value that they all hold."""
    found = [number]
    while keeps_order(graph, found[-1]) or is_cast(graph, found[-1]):
        found.append(next(graph.nodes[found[-1]].reads()))
    return found


def groups(cutter: Cutter, linears: Sequence[Linear], merges: Callable[[Linear], bool]) -> Iterator[Group]:
    """Puts each product in one group. Siblings that do not gate each other share one only if `merges` says so."""
    graph, families = cutter.graph, defaultdict(list)
    for linear in linears:
        *leads, origin = lead_in(graph, linear.left)
        casts = tuple(graph.tensor(i).dtype for i in leads if is_cast(graph, i))
        key = (origin, casts, graph.tensor(linear.left).shape) if linear.right in cutter.weight_only else linear.node
        families[key].append(linear)
    for family in families.values():
        for pair in list(itertools.pairwise(family)):
            if all(x in family for x in pair) and len({linear.sizes(graph) for linear in pair}) == 1:
                group = Group(pair, _epilogue(cutter, [linear.node for linear in pair]))
                if group.chain and group.cut(cutter):
                    family = [linear for linear in family if linear not in pair]
                    yield group
        for start in range(0, len(family), _MOST_SIBLINGS):
            group = Group(tuple(family[start : start + _MOST_SIBLINGS]))
            if len(group.linears) > 1 and all(map(merges, group.linears)) and group.cut(cutter):
                yield group
                continue
            for linear in group.linears:
                fused = Group((linear,), _epilogue(cutter, [linear.node]))
                yield fused if fused.cut(cutter) else Group((linear,))


def _epilogue(cutter: Cutter, values: Sequence[int]) -> tuple[int, ...]:
    """A last cast to float32 is left out: it would double the bytes stored, and may be the start of a norm."""
    graph, chain = cutter.graph, chains.after(cutter, values)
    if chain and is_cast(graph, chain[-1]) and graph.tensor(chain[-1]).dtype == "float32":
        chain.pop()
        while chain and keeps_order(graph, chain[-1]):
            chain.pop()
    return tuple(chain if chain or len(values) > 1 else permuted.chain_after(cutter, values[0]))


def renumbered(group: Group, site: Site, region: Graph) -> Group:
    """The group in its extracted region."""
    numbers = {old: new for new, old in enumerate((*site.inputs, *site.nodes))}
    linears = (as_linear(region, numbers[value]) for value in group.values)
    return Group(tuple(filter(None, linears)), tuple(numbers[i] for i in group.chain))


def hook(region: Graph, group: Group, name: str = "epilogue") -> source.Hook:
    if (permute := permuted.find(region, group.chain)) is not None:
        return permuted.hook(region, name, permute, group.results[0])
    m, widths, _ = group.sizes(region)
    values = group.values if group.gated else group.values[:1]
    return emitter.emit(region, name, values, group.results[0], (m, widths[0]))


def vectors(region: Graph, wanted: Mapping[str, tuple[int | None, int]]) -> dict[str, list[str]]:
    """For each name with a node and a length, the statements that make it a contiguous vector, if it is not one."""
    return {
        name: [*source.replay(region, [i]), f"{name} = {variable(region, i)}.reshape(-1).expand({n}).contiguous()"]
        for name, (i, n) in wanted.items()
        if i is not None
    }


def biases(region: Graph, group: Group) -> dict[str, list[str]]:
    """Each product's bias as in `vectors`, with zeros for one that has none. Empty if none has any."""
    pairs = zip(group.linears, group.sizes(region)[1], strict=True)
    wanted = {f"bias{i}": (linear.bias, n) for i, (linear, n) in enumerate(pairs)}
    if not (found := vectors(region, wanted)):
        return {}
    return found | {name: [f"{name} = {zeros(min(found), n)}"] for name, (i, n) in wanted.items() if i is None}


def zeros(like: str, n: int) -> str:
    """Unlike `new_zeros`, it reads no weight, so a live model makes it only once."""
    return f"torch.zeros({n}, dtype={like}.dtype, device={like}.device)"


def turned(region: Graph, group: Group) -> bool:
    """Whether the weights lie as [K, N], as GPT-2's do, in rows that start on 16 bytes."""
    weights = [region.tensor(linear.right) for linear in group.linears]
    return all(x.stride == (x.shape[1], 1) and x.shape[1] % 8 == 0 and x.shape[0] % 8 == 0 for x in weights)


def returned(region: Graph, group: Group) -> str:
    """The statement that returns the list `outs` of matrices in the results' shapes."""
    if (permute := permuted.find(region, group.chain)) is not None:
        return f"return outs[0].{permuted.view(region, permute)}"
    shapes = (region.tensor(result).shape for result in group.results)
    return "return " + ", ".join(
        f"outs[{i}].view({(-1, *shape[1:]) if shape else ()})" for i, shape in enumerate(shapes)
    )
