"""The source of a split product's replacement."""

from collections.abc import Sequence

from msgspec import structs

from kopt.graph.ir import Graph
from kopt.graph.printing import statement, variable
from kopt.rules import emitter, source
from kopt.rules.linear import Linear
from kopt.rules.split.methods import Method
from kopt.rules.split.operands import before_copy, fusible
from kopt.rules.split.tails import Tail
from kopt.rules.split.tilings import Config

# Each launcher's kernel files.
_KERNELS = {
    "multiply": ("halves", "split_tiles"),
    "multiply_short": ("halves", "split_short"),
    "multiply_stream": ("split_stream",),
    "multiply_direct": ("split_direct",),
}


class _Writer:
    def __init__(self, region: Graph, launcher: str) -> None:
        self.region, self.launcher = region, launcher
        self.weight_only = region.weight_only()
        self.prepare: list[str] = []
        self.prepared: list[str] = []
        self.run: list[str] = []

    def whole(self, number: int) -> str:
        """The variable in `run` of a node's value. A mere view of a weight takes no memory of its own."""
        region, name = self.region, variable(self.region, number)
        if number in self.weight_only and not region.nodes[region.base(number)].is_input:
            self.prepare += [*source.replay(region, [number]), f"{name}_made = {name}.contiguous()"]
            self.prepared.append(f"{name}_made")
            return f"{name}_made"
        self.run += source.replay(region, [number])
        return name

    def operand(self, name: str, operand: int, k_axis: int) -> str:
        """The operand as rows along K, in the form that the launcher takes."""
        region, turned = self.region, "" if k_axis == -1 else ".mT"
        number = before_copy(region, operand)
        rows = self.whole(number) + turned
        if self.launcher == "multiply_direct" or (self.launcher == "multiply_stream" and k_axis == -2):
            return rows
        if number in self.weight_only:
            halves = [f"{name}_hi", f"{name}_lo", f"{name}_scales"]
            self.prepare += source.replay(region, [number])
            self.prepare.append(f"{', '.join(halves)} = split({variable(region, number)}{turned})")
            self.prepared += halves
            return f"({rows}, {', '.join(halves)})"
        self.run.append(f"{name} = {'split_fused' if fusible(region.tensor(number), k_axis) else 'split'}({rows})")
        return f"({rows}, *{name})"

    def shape(self, linear: Linear) -> str:
        """Batch, M and N. Those of data are read from it, so that they can be symbolic."""
        region, sizes = self.region, [str(size) for size in linear.sizes(self.region)[:3]]
        for place, operand, axis in ((1, linear.left, -2), (2, linear.right, -1)):
            if (number := before_copy(region, operand)) not in self.weight_only:
                name, rank = variable(region, number), len(region.tensor(number).shape)
                sizes[0] = " * ".join(f"{name}.shape[{i}]" for i in range(rank - 2)) or "1"
                sizes[place] = f"{name}.shape[{axis}]"
        return f"({', '.join(sizes)})"

    def product(self, linear: Linear, operands: str, hook: source.Hook, tail: Tail) -> None:
        """Sets the variable of the tail's last value."""
        region = self.region
        _, m, n, _ = linear.sizes(region)
        arguments = [operands, self.shape(linear), hook.arguments]
        if linear.alpha != 1:
            arguments.append(f"alpha={float(linear.alpha)}")
        if linear.bias is not None:
            arguments.append(f"bias={self.whole(linear.bias)}, beta={float(linear.beta)}")
        if (dtype := region.tensor(tail.value).dtype) != "float32":
            arguments.append(f"dtype=torch.{dtype}")
        if tail.ending:
            arguments.append(f'ending="{tail.ending}"')
        if tail.ending in ("triu", "tril"):
            diagonal = region.nodes[tail.last].kwargs.get("diagonal", 0)
            assert isinstance(diagonal, int)
            arguments.append(f"diagonal={max(-m, min(n, diagonal))}")
        self.run.append(f"out = {self.launcher}({', '.join(arguments)}, **tiling)")
        if tail.ending in ("", "triu", "tril"):
            result = tail.last if tail.ending else tail.value
            self.run.append(f"{variable(region, result)} = out.view({_any_first(region.tensor(result).shape)})")
            return
        # The same reduction, of the tiles' partial results.
        reduced = next(region.nodes[tail.last].reads())
        if region.nodes[tail.last].name == "mean":
            self.run.append(f"out = out * (out.shape[-1] / {n})")
        rows = _any_first(region.tensor(reduced).shape[:-1])
        self.run.append(f"{variable(region, reduced)} = out.view(*{rows}, out.shape[-1])")
        self.run += [statement(region, i) for i in range(tail.last, len(region.nodes)) if i not in self.weight_only]


def _any_first(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (-1, *shape[1:]) if shape else ()


def write(
    region: Graph, linears: Sequence[Linear], tail: Tail | None, method: Method, configs: Sequence[Config]
) -> tuple[str, str]:
    """The source and its summary. Several products share their left operand, and have no tail."""
    first = linears[0]
    launcher = f"multiply_{method}" if method != "halves" else "multiply_short" if "STEPS" in configs[0] else "multiply"
    batch, m, n, k = first.sizes(region)
    hook = emitter.emit(region, "epilogue", [first.node], tail.value if tail else first.node, (batch, m, n))
    writer = _Writer(region, launcher)
    left = writer.operand("a", first.left, -1)
    for count, linear in enumerate(linears):
        right = writer.operand(f"b{count or ''}", linear.right, -2)
        writer.product(
            structs.replace(linear, left=first.left), f"{left}, {right}", hook, tail or Tail((), linear.node)
        )
    writer.run.append(f"return {', '.join(variable(region, i) for i in region.outputs)}")
    prepared = list(dict.fromkeys(writer.prepared))
    entries = source.entry_points(region, writer.prepare, prepared, writer.run, ["**tiling"], [hook])
    widths = " and ".join(f"{k}x{linear.sizes(region)[2]}" for linear in linears)
    summary = f"float32 {m}x{k} @ {widths}" + (f", batch {batch}," if batch > 1 else "")
    summary += f" as {'six bfloat16' if method == 'direct' else 'three float16'} products on tensor cores"
    summary += ", splitting the weight as it is read" if method == "stream" else ""
    summary += ", with the ops that follow" if tail and tail.nodes else ""
    return source.module(f"{summary}.", [source.configs(configs), *entries], _KERNELS[launcher], [hook]), summary
