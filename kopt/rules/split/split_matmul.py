"""float32 mm, addmm, bmm and baddbmm on 16-bit tensor cores, at float32's accuracy."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from msgspec import structs

from kopt.graph.open_sizes import varies
from kopt.rules import emitter
from kopt.rules.convolution import as_convolution
from kopt.rules.draft import Call, Draft, Role
from kopt.rules.linear import Linear, as_linear, linears, reshapes
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.shapes import any_first
from kopt.rules.split import epilogues, methods
from kopt.rules.split.epilogues import Epilogue
from kopt.rules.split.methods import Method
from kopt.rules.split.operands import before_copy, copy_chain, fusible
from kopt.rules.split.tilings import Shape

# Row numbers and steps of K are 32-bit in the kernels and in TMA. Offsets are 64-bit.
_MOST_ROWS = 2**31 - 2**16
# Products with a smaller share of a graph's arithmetic get one candidate.
_MINOR_SHARE = 0.1
# Each launcher's kernel files.
_KERNELS = {
    "multiply": ("kernels.halves", "kernels.split_tiles"),
    "multiply_short": ("kernels.halves", "split.kernels.short"),
    "multiply_stream": ("split.kernels.stream",),
    "multiply_direct": ("split.kernels.direct",),
}
_TRIANGLES = ("triu", "tril")


def split_matmul(graph: RuleGraph) -> Iterator[Draft]:
    if graph.environment.precision["matmul"] != "ieee" or graph.gpu.arch < 80:
        return
    found = [linear for linear in linears(graph) if _supported(graph, linear)]
    minor, presplit = _minor_sizes(graph, found), defaultdict(list)
    for linear in found:
        (best, *close), epilogue = methods.likeliest(graph, linear), epilogues.follow(graph, linear.node)
        if best != "direct":
            presplit[best].append(linear)
        # Inductor fuses what follows into the sum of K's parts.
        in_parts = any("PARTS" in config for config in methods.configs(best, Shape(*linear.sizes(graph)), graph.gpu))
        fused = bool(epilogue.nodes) and not in_parts
        yield from _drafts(graph, [linear], best, epilogue if fused else None)
        # A bare product stands in if the epilogue is slow, fails a gate, or goes to another region.
        if linear.sizes(graph) not in minor and (close or fused):
            yield from _drafts(graph, [linear], close[0] if close else best)
    for method, alike in presplit.items():
        for group in _siblings(graph, alike):
            yield from _drafts(graph, group, method)


def _supported(graph: RuleGraph, linear: Linear) -> bool:
    """K decides how rows are padded, and the steps of a bias are the kernels' constants."""
    batch, m, n, k = linear.sizes(graph)
    tensors = [graph.tensor(i) for i in (linear.node, *graph.nodes[linear.node].reads())]
    constant = not varies(k, () if linear.bias is None else graph.tensor(linear.bias).stride)
    return constant and max(batch * max(m, n), k) < _MOST_ROWS and all(x.dtype == "float32" for x in tensors)


def _minor_sizes(graph: RuleGraph, found: Sequence[Linear]) -> set[tuple[int, ...]]:
    counts = Counter(linear.sizes(graph) for linear in found)
    flops = {sizes: 2 * math.prod(sizes) * count for sizes, count in counts.items()}
    convolutions = filter(None, (as_convolution(graph, number) for number in range(len(graph.nodes))))
    total = sum(flops.values()) + sum(conv.flops(graph) for conv in convolutions)
    return {sizes for sizes, own in flops.items() if own < _MINOR_SHARE * total}


def _siblings(graph: RuleGraph, found: Sequence[Linear]) -> list[list[Linear]]:
    """Products of one data operand with different weights, which can share its split."""
    groups: dict[tuple[int, tuple[int, ...]], list[Linear]] = defaultdict(list)
    for linear in found:
        if graph.are_weights(linear.right, linear.bias):
            groups[reshapes(graph, linear.left)[-1], graph.tensor(linear.left).shape].append(linear)
    return [group for group in groups.values() if len(group) > 1]


def _drafts(graph: RuleGraph, group: Sequence[Linear], method: Method, epilogue: Epilogue | None = None) -> list[Draft]:
    """One, or none if these are no region. Several products share their left operand, and have no epilogue."""
    nodes = [linear.node for linear in group] + list(epilogue.nodes if epilogue else ())
    nodes += [i for x in group for operand in (x.left, x.right) for i in copy_chain(graph, operand, x.node)]
    if len(group) > 1:  # the region must show that their operands are one
        nodes += [i for linear in group for i in reshapes(graph, linear.left)[:-1]]
    if (region := graph.region(nodes)) is None:
        return []
    inside = [product for linear in group if (product := as_linear(region, region.inner(linear.node)))]
    return [_Writer(region, inside, method, epilogue and epilogue.inside(region)).draft]


class _Writer:
    def __init__(self, region: Region, group: Sequence[Linear], method: Method, epilogue: Epilogue | None) -> None:
        first, shapes = group[0], [Shape(*linear.sizes(region)) for linear in group]
        configs = methods.configs(method, max(shapes, key=lambda shape: shape.n), region.gpu)
        of_halves = "multiply_short" if "STEPS" in configs[0] else "multiply"
        self.region, self.launcher = region, of_halves if method == "halves" else f"multiply_{method}"
        batch, m, n, k = first.sizes(region)
        hook = emitter.emit(region, "epilogue", [first.node], epilogue.value if epilogue else first.node, (batch, m, n))
        summary = f"float32 {m}x{k} @ " + " and ".join(f"{k}x{shape.n}" for shape in shapes)
        summary += f", batch {batch}," if batch > 1 else ""
        summary += f" as {'six bfloat16' if method == 'direct' else 'three float16'} products on tensor cores"
        summary += ", splitting the weight as it is read" if method == "stream" else ""
        summary += ", with the ops that follow" if epilogue else ""
        kernels = _KERNELS[self.launcher]
        self.draft = Draft(region, summary, kernels=kernels, hooks=[hook], configs=configs, role=Role.PRODUCT)
        left = self._operand("a", first.left, -1)
        for count, linear in enumerate(group):
            right = self._operand(f"b{count or ''}", linear.right, -2)
            shape = self._shape(structs.replace(linear, left=first.left))
            self._product(linear, [left, right, shape], epilogue or Epilogue((), linear.node))
        self.draft.run.append(f"return {region.variables(region.outputs)}")

    def _whole(self, number: int) -> str:
        """The variable in `run` of a node's value. A mere view of a weight takes no memory of its own."""
        region, name = self.region, self.region.variable(number)
        if region.are_weights(number) and region.base(number) not in region.inputs:
            self.draft.prepare.append(region.replay([number]))
            self.draft.keep(f"{name}_made", f"{name}.contiguous()")
            return f"{name}_made"
        self.draft.run.append(region.replay([number]))
        return name

    def _operand(self, name: str, operand: int, k_axis: int) -> str:
        """The operand as rows along K, in the form that the launcher takes."""
        region, draft, turned = self.region, self.draft, "" if k_axis == -1 else ".mT"
        number = before_copy(region, operand)
        rows = self._whole(number) + turned
        if self.launcher == "multiply_direct" or (self.launcher == "multiply_stream" and k_axis == -2):
            return rows
        if region.are_weights(number):
            halves = [f"{name}_hi", f"{name}_lo", f"{name}_scales"]
            draft.prepare += [
                region.replay([number]),
                f"{', '.join(halves)} = split({region.variable(number)}{turned})",
            ]
            draft.prepared += halves
            return f"({rows}, {', '.join(halves)})"
        draft.run.append(f"{name} = {'split_fused' if fusible(region.tensor(number), k_axis) else 'split'}({rows})")
        return f"({rows}, *{name})"

    def _shape(self, linear: Linear) -> str:
        """Batch, M and N. Those of data are read from it, so that a later build can reuse the source at other sizes."""
        region, sizes = self.region, [str(size) for size in linear.sizes(self.region)[:3]]
        for place, operand, axis in ((1, linear.left, -2), (2, linear.right, -1)):
            if not region.are_weights(number := before_copy(region, operand)):
                name, rank = region.variable(number), len(region.tensor(number).shape)
                sizes[0] = " * ".join(f"{name}.shape[{i}]" for i in range(rank - 2)) or "1"
                sizes[place] = f"{name}.shape[{axis}]"
        return f"({', '.join(sizes)})"

    def _product(self, linear: Linear, arguments: list[object], epilogue: Epilogue) -> None:
        """Sets the variable of the epilogue's last value."""
        region, run, ending = self.region, self.draft.run, epilogue.ending
        _, m, n, _ = linear.sizes(region)
        arguments.append(self.draft.hooks[0].arguments)
        if linear.alpha != 1:
            arguments.append(f"alpha={float(linear.alpha)}")
        if linear.bias is not None:
            arguments.append(f"bias={self._whole(linear.bias)}, beta={float(linear.beta)}")
        if (dtype := region.tensor(epilogue.value).dtype) != "float32":
            arguments.append(f"dtype=torch.{dtype}")
        if ending:
            arguments.append(f'ending="{ending}"')
        if ending in _TRIANGLES:
            diagonal = region.nodes[epilogue.last].kwargs.get("diagonal", 0)
            assert isinstance(diagonal, int)
            arguments.append(f"diagonal={int(max(-m, min(n, diagonal)))}")
        run.append(Call(self.launcher, [*arguments, "**config"], "out"))
        if not ending or ending in _TRIANGLES:
            result = epilogue.last if ending else epilogue.value
            run.append(f"{region.variable(result)} = out.view({any_first(region.tensor(result).shape)})")
            return
        # The same reduction, of the tiles' partial results.
        reduced = region.operand(epilogue.last)
        if region.nodes[epilogue.last].name == "mean":
            run.append(f"out = out * (out.shape[-1] / {n})")
        rows = any_first(region.tensor(reduced).shape[:-1])
        run.append(f"{region.variable(reduced)} = out.view(*{rows}, out.shape[-1])")
        run += [region.statement(i) for i in region.of_data() if i >= epilogue.last]
