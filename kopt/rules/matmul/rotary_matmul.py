"""The products that make queries and keys, with each head's norm and rotary embedding, as one kernel."""

import itertools
from collections.abc import Iterator, Sequence

from msgspec import Struct

from kopt.graph.ir import Tensor
from kopt.rules.draft import Call, Draft, Role
from kopt.rules.hardware import Gpu, tilings
from kopt.rules.linear import Linear
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.matmul import columns, groups, passes
from kopt.rules.matmul.fused_matmul import configs, is_small
from kopt.rules.matmul.groups import Operand
from kopt.rules.matmul.heads import Heads, heads_of
from kopt.rules.matmul.rotations import rotations
from kopt.rules.shapes import dense, power_of_two

_KEYWORDS = "BM BN BK TMA WARPS STAGES"
# A tile holds whole heads. For other sizes than these, it has 128 columns and then one of the extra widths.
_HEAD_SIZES, _EXTRA_WIDTHS = (16, 32, 64, 128, 256), (64, 32, 16)
_NARROWEST_STRIP = 8  # of a head's columns, which then are one vector of 16 bytes


class _Projection(Struct, frozen=True):
    """Queries and keys, and the `values` that the launch stores as they are. `views` lead to those in one weight.

    Where the queries have a pitch, the values are the last head of each run. They may also be a gate.
    """

    pair: tuple[Heads, Heads]
    values: Operand | None = None
    views: tuple[int, ...] = ()

    @property
    def operands(self) -> list[Operand]:
        if self.pair[0].pitch:
            return [Operand(linear) for linear in dict.fromkeys(heads.linear for heads in self.pair)]
        return [*(Operand(heads.linear, heads.columns) for heads in self.pair), *filter(None, [self.values])]

    def region(self, graph: RuleGraph) -> Region | None:
        """None if something else needs a value that the launch would not store."""
        linears, results = [x.linear for x in self.operands], {heads.rotation.result for heads in self.pair}
        inside = self.pair[0].nodes.union(self.pair[1].nodes, self.views, (linear.node for linear in linears))
        if any(table in inside for heads in self.pair for table in (heads.rotation.cos, heads.rotation.sin)):
            return None
        region = graph.region([*groups.leads(graph, linears), *inside])
        others = set(region.site.outputs) - results if region else ()
        return region if all(self.holds_values(graph, i) for i in others) else None

    def holds_values(self, graph: RuleGraph, number: int) -> bool:
        if self.values is None:
            return False
        found = columns.columns(graph, number, self.values.linear.node, self.pair[0].pitch)
        return found is not None and found.start >= (self.values.part or found).start


def rotary_matmul(graph: RuleGraph) -> Iterator[Draft]:
    for projection in _projections(graph):
        if (region := projection.region(graph)) and (inner := next(_projections(region), None)):
            yield _draft(region, inner)


def _projections(graph: RuleGraph) -> Iterator[_Projection]:
    """A live call would have to copy a weight that does not lie as `nn.Linear`'s does."""
    layers = [x for x in groups.layers_in_16_bits(graph) if x.sizes(graph)[1] > groups.THIN_ROWS]
    layers = [x for x in layers if graph.environment.frozen or graph.tensor(x.right).stride[0] == 1]
    found = (heads_of(graph, rotation) for rotation in (rotations(graph) if layers else ()))
    suited = sorted((x for x in found if x and _suits(graph, x)), key=lambda x: (x.linear.node, x.columns.start))
    for family in groups.families(graph, layers):
        for pair in itertools.pairwise(x for x in suited if x.linear in family):
            if _are_alike(graph, pair) and (one := _with_values(graph, pair, family)):
                yield one


def _suits(graph: RuleGraph, heads: Heads) -> bool:
    rotation, result = heads.rotation, graph.tensor(heads.rotation.result)
    tables = _table(graph, rotation.cos), _table(graph, rotation.sin)
    if result.shape[-1] not in _HEAD_SIZES and (heads.norm or not _extra_width(result.shape[-1])):
        return False
    if rotation.step != power_of_two(rotation.step) and rotation.step % _NARROWEST_STRIP:
        return False
    if result.dtype != graph.tensor(heads.linear.node).dtype or not result.is_dense or result.stride[-1] != 1:
        return False
    by_column = all(x.shape[-1] == rotation.width // (1 + rotation.halved) for x in tables)
    return by_column and not any(heads.strides(x)[2] for x in tables) and not (heads.norm and heads.norm.centred)


def _table(graph: RuleGraph, number: int) -> Tensor:
    """As the kernel reads it. One whose columns lie apart is made contiguous first."""
    table = graph.tensor(number)
    return table if table.stride[-1] == 1 else dense(table.shape, table.dtype, table.device)


def _extra_width(size: int) -> int:
    """0 if none makes a tile of whole heads."""
    suited = size > _HEAD_SIZES[0] and size % _NARROWEST_STRIP == 0
    return next((width for width in _EXTRA_WIDTHS if suited and (128 + width) % size == 0), 0)


def _are_alike(graph: RuleGraph, pair: Sequence[Heads]) -> bool:
    """Whether queries and keys can share a kernel."""
    tables = ((heads, _table(graph, i)) for heads in pair for i in (heads.rotation.cos, heads.rotation.sin))
    return len({(_settings(graph, heads), x.dtype, heads.strides(x)) for heads, x in tables}) == 1


def _settings(graph: RuleGraph, heads: Heads) -> tuple[object, ...]:
    rotation, norm = heads.rotation, heads.norm
    normed = norm and (norm.eps, norm.gain is not None and graph.tensor(norm.gain).dtype)
    turned = (graph.tensor(rotation.result).shape[-1], rotation.width, rotation.step, rotation.halved)
    return turned, normed, heads.length


def _with_values(graph: RuleGraph, pair: tuple[Heads, Heads], family: Sequence[Linear]) -> _Projection | None:
    (first, second), n = pair, pair[1].linear.sizes(graph)[2]
    if first.pitch:
        return _interleaved(graph, pair)
    if second.pitch:
        return None
    if first.linear != second.linear:
        if any(len(heads.columns) != heads.linear.sizes(graph)[2] for heads in pair):
            return None
        # cuBLAS keeps values that fill the GPU by themselves.
        later = [x for x in family if x.node > second.linear.node and x.sizes(graph)[2] == n and is_small(graph, x)]
        joint = _Projection(pair, Operand(later[0]) if later else None)
        return joint if joint.region(graph) else _Projection(pair)
    if first.columns.start or first.columns.stop != second.columns.start:
        return None
    if second.columns.stop == n:
        return _Projection(pair)
    return _with_views(graph, pair, Operand(second.linear, range(second.columns.stop, n)))


def _interleaved(graph: RuleGraph, pair: tuple[Heads, Heads]) -> _Projection | None:
    """Runs of a query, a key and a value. Or runs of a query and a gate, beside keys with a weight of their own."""
    (first, second), size = pair, len(pair[0].columns)
    if first.linear == second.linear:
        fits = first.pitch == second.pitch == 3 * size and second.columns.start == size
    else:
        fits = first.pitch == 2 * size and len(second.columns) == second.linear.sizes(graph)[2]
    values = Operand(first.linear, range(first.pitch - size, first.pitch))
    return _with_views(graph, pair, values) if fits and not first.columns.start else None


def _with_views(graph: RuleGraph, pair: tuple[Heads, Heads], values: Operand) -> _Projection:
    whole = _Projection(pair, values)

    def ends(view: int) -> bool:
        return whole.holds_values(graph, view) or any(view in x.nodes and _is_within(graph, view, x) for x in pair)

    return _Projection(pair, values, tuple(columns.views_until(graph, values.linear.node, ends)))


def _is_within(graph: RuleGraph, view: int, heads: Heads) -> bool:
    return columns.columns(graph, view, heads.linear.node, heads.pitch) == heads.columns


def _configs(m: int, n: int, k: int, size: int, gpu: Gpu) -> list[dict[str, int]]:
    """The plain product's tilings that hold a head of this size."""
    if size not in _HEAD_SIZES:
        hopper = [(128, 128, 64, True, 8, 4), (64, 128, 64, True, 4, 3)]
        rows = hopper if gpu.like_hopper else [(128, 128, 32, False, 8, 4)]
        return [x | {"BX": _extra_width(size)} for x in tilings(_KEYWORDS, *rows)]
    plain = [x for x in configs(m, n, k, False, False, False, gpu) if x["BN"] >= size]
    wide = [64, 256, 64, True, 4, 4] if gpu.like_hopper else [64, 256, 32, False, 8, 4]
    return tilings(_KEYWORDS, *[[x[name] for name in _KEYWORDS.split()] for x in plain] or [wide])


def _draft(region: Region, projection: _Projection) -> Draft:
    pair, operands = projection.pair, projection.operands
    rotation, norm, (_, m, _, k) = pair[0].rotation, pair[0].norm, pair[0].linear.sizes(region)
    result, widths = region.tensor(rotation.result), [len(x.part or range(x.linear.sizes(region)[2])) for x in operands]
    size, rotated = result.shape[-1], sum(region.tensor(heads.rotation.result).numel for heads in pair)
    draft = Draft(
        region,
        f"{result.dtype} {m}x{k} @ {k}x{'+'.join(map(str, widths))}, with {'the norm and ' * bool(norm)}the rotary "
        "embedding of each head, in one kernel",
        kernels=["matmul.kernels.packing", "matmul.kernels.rotary"],
        configs=_configs(m, sum(widths), k, size, region.gpu),
        beats_floor=passes.repays(widths, 2 * int(rotated) // int(m), k),
        role=Role.PRODUCT,
        prepare=[region.replay(x.linear.right for x in operands)],
        run=[region.replay([pair[0].linear.left])],
    )
    for i, operand in enumerate(operands):
        draft.keep(f"b{i}", f"packed({operand.weight(region)}.mT)")
    weights, biases = ", ".join(draft.prepared), groups.biases(region, operands)
    gains = groups.vectors(region, {f"gain{i}": (x.norm.gain if x.norm else None, size) for i, x in enumerate(pair)})
    draft.add(biases, gains)
    tables = [table for heads in pair for table in (heads.rotation.cos, heads.rotation.sin)]
    for table in filter(region.are_weights, tables):
        draft.prepare.append(region.replay([table]))
        draft.keep(region.variable(table), region.variable(table))
    draft.run.append(region.replay(table for table in tables if not region.are_weights(table)))
    laid_out = ", ".join(region.variable(x) + ".contiguous()" * (region.tensor(x).stride[-1] != 1) for x in tables)
    left = region.variable(pair[0].linear.left)
    outs = [*(heads.rotation.result for heads in pair), *([projection.values.linear.node] if projection.values else [])]
    steps = [step // size for heads in pair for step in heads.strides(region.tensor(heads.rotation.result))]
    for out in outs:
        tensor = region.tensor(out)
        draft.run.append(f"{region.variable(out)} = {left}.new_empty_strided({tensor.shape}, {tensor.stride})")
    arguments = [f"packed({left})", f"[{weights}]", *(f"[{', '.join(code.prepared)}]" for code in (biases, gains))]
    arguments += [f"[{laid_out}]", f"[{region.variables(outs)}]", str(pair[0].length), str(steps)]
    arguments += [str(pair[0].strides(_table(region, rotation.cos))[:2]), str(pair[0].pitch // size or 1), str(size)]
    arguments += [*map(str, (rotation.width, rotation.step, rotation.halved, norm and float(norm.eps))), "**config"]
    draft.run += [Call("rotary", arguments), region.computing(set(projection.views))]
    draft.run.append(f"return {region.variables(region.outputs)}")
    return draft
