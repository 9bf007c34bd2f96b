"""Sums, means and average pools of a convolution, moved into its input and its weights."""

import math
from collections.abc import Iterator

from kopt.graph.ir import Tensor
from kopt.graph.open_sizes import varies
from kopt.rules.algebra import costs, infinities, rewrite
from kopt.rules.algebra.channels import vector
from kopt.rules.algebra.pooling import Pooled, stages
from kopt.rules.algebra.rewrite import Rewrite, reshaped_to
from kopt.rules.algebra.windows import Slide, Table, Total, slide, total
from kopt.rules.conv.depthwise_conv import depthwise_conv
from kopt.rules.conv.gemm_conv import gemm_conv
from kopt.rules.convolution import Convolution, as_convolution, layers
from kopt.rules.cudnn.channels_last import channels_last
from kopt.rules.cudnn.stretches import stretches
from kopt.rules.draft import Draft, Role
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.render import uses_triton
from kopt.rules.shapes import dense, power_of_two

# Up to this many terms, multiply-and-sum fused with its neighbours takes less time than a call to BLAS.
_THIN = 2**22
_LARGEST_TABLE = 2**14
# These may take the convolution that remains. Plain float32 multiply-adds would be no more accurate than ATen's.
_FOR_THE_REST = (depthwise_conv, gemm_conv, channels_last)


def pool_first(graph: RuleGraph) -> Iterator[Draft]:
    for conv in layers(graph):
        moved = _longest(graph, conv.node)
        if moved is None or not moved.pays_when_live() or not (region := graph.region(moved.pooled.nodes)):
            continue
        for draft in _drafts(region, region.inner(conv.node)):
            # Alone, the library would write the whole result. A longer stretch has other layers to gain on.
            draft.displaces = {Role.STRETCH: [conv.node]} if _stands_alone(graph, conv.node) else {}
            yield draft


def _stands_alone(graph: RuleGraph, number: int) -> bool:
    others = (i for nodes in stretches(graph) if number in nodes for i in nodes if i != number)
    return not any(as_convolution(graph, i) for i in others)


def _drafts(region: Region, number: int) -> list[Draft]:
    """A convolution that remains is tried in its own type too: that is faster, and often accurate enough."""
    moved = _longest(region, number)
    assert moved is not None
    wide, own = (_Writer(region, moved, dtype) for dtype in (moved.wide, moved.x.dtype))
    if not moved.kept:
        return [wide.product()]
    if moved.x.dtype == "float16" and moved.input_terms > 1:
        return [wide.plain()]  # it has no range to spare for a sum of the input
    rest = own.convolution()
    parts = list(rest.parts(_FOR_THE_REST)) if region.environment.device == "cuda" else []
    triton = [rest.around(part) for part in parts if uses_triton(part)][:1]
    library = [rest.around(part) for part in parts if not uses_triton(part)][:1]
    fast = triton + (library or [own.plain()])
    return fast if triton or moved.wide == moved.x.dtype else [*fast, wide.plain()]


def _longest(graph: RuleGraph, number: int) -> "_Moved | None":
    """For the longest chain that saves work."""
    conv = as_convolution(graph, number)
    assert conv is not None
    whole = graph.tensor(number).numel
    smaller = [pooled for pooled in stages(graph, conv) if math.prod(pooled.sizes) < whole]
    return next(filter(_Moved.pays, (_Moved(graph, conv, pooled) for pooled in reversed(smaller))), None)


class _Moved:
    """The sums, moved before the convolution.

    Each spatial axis, by its dimension, is summed away (`totals`), or `kept` by the convolution that remains. That is a
    forward one where every kept axis has a `slide`. Along `boxes` it has one tap, and the input is pooled.
    """

    def __init__(self, graph: RuleGraph, conv: Convolution, pooled: Pooled) -> None:
        self.graph, self.conv, self.pooled, self.x = graph, conv, pooled, graph.tensor(conv.x)
        self.wide = "float32" if self.x.dtype in ("float16", "bfloat16") else "float64"
        self.groups = 1 if None in pooled.terms else conv.groups
        self.kept = [dim for dim in range(2, conv.rank + 2) if pooled.sizes[dim] > 1]
        self.totals: dict[int, Total] = {}
        self.slides: dict[int, Slide] = {}
        self.boxes: dict[int, int] = {}
        for axis, window in enumerate(pooled.windows[2:]):
            if window.size == 1 and (summed := total(conv, axis, window, self.x.shape[axis + 2])):
                self.totals[axis + 2] = summed
            elif window.size > 1 and (one := slide(conv, axis, window)):
                if one.stride > 1 and one == Slide(0, one.stride, 1, ((1,),) * one.stride):
                    self.boxes[axis + 2], one = one.stride, Slide(0, 1, 1, ((1,),))
                self.slides[axis + 2] = one
        self.transposed = len(self.slides) < len(self.kept)
        if self.transposed:
            self.slides, self.boxes = {}, {}
        self.channels = self.x.shape[1] * math.prod(len(summed.sums) for summed in self.totals.values())
        self.kernel = [conv.kernel[dim - 2] if self.transposed else len(self.slides[dim].taps) for dim in self.kept]
        self.taps = {dim: x.taps for dim, x in self.totals.items()} | {dim: x.taps for dim, x in self.slides.items()}
        self.sums_weights = None in pooled.terms or any(
            sum(map(bool, row)) > 1 for table in self.taps.values() for row in table
        )
        # No more of the input's elements go into one of its sums.
        self.input_terms = math.prod(sum(pooled.windows[dim].counts) for dim in (0, *self.totals, *self.boxes))

    def pays(self) -> bool:
        windows, tables = self.pooled.windows, [summed.sums for summed in self.totals.values()]
        if len(self.totals) + len(self.kept) < self.conv.rank:
            return False
        if any(len(table) * len(table[0]) > _LARGEST_TABLE for table in tables):
            return False
        if any(windows[dim].stride > 1 and varies(self.x.shape[dim]) for dim in self.kept):
            return False  # how much of the input is cut off would vary
        pooled = any(windows[dim].counts != (1,) or windows[dim].stride > 1 for dim in self.kept)
        if self.transposed and (pooled or not self.conv.transposed):
            return False
        return self.flops <= self.conv.flops(self.graph)

    def pays_when_live(self) -> bool:
        """Each table takes a pass that writes the weights in float64, or what its sums leave of them."""
        environment = self.graph.environment
        saved = costs.product_bytes(environment, self.x.dtype, self.conv.flops(self.graph) - self.flops, "conv")
        saved += 2 * self.graph.tensor(self.conv.node).nbytes
        return costs.pays(environment, saved, 16 * self.graph.tensor(self.conv.weight).numel)

    @property
    def flops(self) -> int:
        places = math.prod((self.x.shape if self.transposed else self.pooled.sizes)[dim] for dim in self.kept)
        return 2 * math.prod(self.pooled.sizes[:2]) * places * math.prod(self.kernel) * self.channels // self.groups

    @property
    def summary(self) -> str:
        shapes = ("x".join(map(str, shape)) for shape in (self.graph.tensor(self.conv.node).shape, self.pooled.sizes))
        return "sums from {} to {} taken before the convolution".format(*shapes)


class _Writer:
    """Collects the statements that make `x`, `weight` and `bias` in `dtype`, with summed axes moved into channels.

    Where `x` or `weight` holds sums, `x_mixed` or `mixed` flags those of mixed signs.
    """

    def __init__(self, region: Region, moved: _Moved, dtype: str) -> None:
        self.region, self.moved, self.dtype = region, moved, dtype
        self.result = region.tensor(moved.pooled.nodes[-1])
        self.biased = moved.conv.bias is not None or any(term and term.op == "+" for term in moved.pooled.terms)
        # Unless `dtype` has far more range, the input is scaled down first: a channel of fill values must not overflow.
        roomy = dtype == "float64" or moved.x.dtype == "float16"
        self.headroom = 1 if roomy else power_of_two(moved.input_terms)
        self.prepare: list[str] = []
        self.kept = ["mixed"] * moved.sums_weights
        self.inputs = ["x", *["x_mixed"] * (moved.input_terms > 1)]
        self.run = [f"x = {region.variable(moved.conv.x)}"]
        self._weights()
        self._input()

    def product(self) -> Draft:
        moved, groups = self.moved, self.moved.groups
        thin = math.prod(moved.pooled.sizes) * moved.channels // groups <= _THIN
        run = [*self.run, f"a, b = by_group(x, {groups}), weight.unflatten(0, ({groups}, -1))"]
        flags = {"a": f"by_group(x_mixed, {groups})"} if moved.input_terms > 1 else {}
        flags |= {"b": "mixed.view(b.shape)"} if moved.sums_weights else {}
        run += [f"{name}_mixed = {value}" for name, value in flags.items()]
        run += [*infinities.product(thin, f"torch.{self.dtype}", flags), "y = y.transpose(0, 1).flatten(1)"]
        run += [*(["y = y + bias"] if self.biased else []), reshaped_to(self.result)]
        return self._draft(self.prepare, [*self.kept, "weight", *["bias"] * self.biased], run, bool(flags) and not thin)

    def plain(self) -> Draft:
        """A CPU starts each sum from the bias, and then rounds every term at the bias's size."""
        return self.convolution(bias_last=self.biased and self.dtype == "float32").plain()

    def convolution(self, bias_last: bool = False) -> Rewrite:
        moved, conv, sizes = self.moved, self.moved.conv, self.moved.pooled.sizes
        lengths = [sizes[dim] if dim in moved.boxes else moved.x.shape[dim] for dim in moved.kept]
        made = [sizes[dim] for dim in moved.kept]
        run = list(self.run)
        if moved.transposed:
            given = (conv.stride, conv.padding, conv.dilation, conv.output_padding)
            stride, padding, dilation, extra = (tuple(each[dim - 2] for dim in moved.kept) for each in given)
            weight = (moved.channels, sizes[1] // moved.groups, *moved.kernel)
        else:
            slides = [moved.slides[dim] for dim in moved.kept]
            stride, dilation = tuple(x.stride for x in slides), tuple(x.dilation for x in slides)
            padding, extra = tuple(max(-x.first, 0) for x in slides), (0,) * len(slides)
            weight = (sizes[1], moved.channels // moved.groups, *moved.kernel)
            edges, lengths, made = _fit(slides, lengths, made)
            run += [f"{name} = torch.constant_pad_nd({name}, {edges})" for name in self.inputs if any(edges)]
        x = moved.x
        if len(run) > 1 or self.dtype != x.dtype:
            run.append(f"x = x.to(torch.{self.dtype}).contiguous()")
            # This has Inductor store the sums once. It would otherwise write a copy for each kernel that takes them.
            run += ["x = x.as_strided(x.shape, x.stride())"] if moved.input_terms > 1 else []
            x = self._dense((sizes[0], moved.channels, *lengths))
        crop = ", ".join(f":{sizes[dim]}" for dim in moved.kept)
        result = self._dense((*sizes[:2], *made), channels_last=x.stride[1] == 1 < x.shape[1])
        settings = (stride, padding, dilation, moved.transposed, extra, moved.groups)
        inner = rewrite.convolution(x, self._dense(weight), self.biased and not bias_last, settings, result)
        meetings = ["x_mixed, infinite"] * (moved.input_terms > 1) + ["x, mixed"] * moved.sums_weights
        after = [f"y = fill_convolution_nans(y, {operands}, {settings})" for operands in meetings]
        after += [f"y = y[..., {crop}]"] if made != [sizes[dim] for dim in moved.kept] else []
        after += [f"y = y + bias.view(-1{', 1' * len(made)})"] if bias_last else []
        after.append(reshaped_to(self.result))
        prepare, kept = list(self.prepare), [*self.kept, *["bias"] * bias_last]
        if moved.input_terms > 1:
            prepare.append("infinite = weight.isinf()")
            kept.append("infinite")
        return Rewrite(self._draft(prepare, kept, run, bool(meetings)), inner, after)

    def _draft(self, prepare: list[str], prepared: list[str], run: list[str], fills_nans: bool) -> Draft:
        region = self.region
        return Draft(
            region,
            self.moved.summary,
            kernels=[*rewrite.KERNELS, *[infinities.kernel_file(region.environment)] * fills_nans],
            beats_floor=True,
            prepare=[region.replay(region.weight_only), *prepare],
            prepared=prepared,
            run=[*run],
        )

    def _weights(self) -> None:
        moved, graph, conv = self.moved, self.region, self.moved.conv
        given = graph.variable(conv.weight)
        lines = [f"weight = swapped(weight, {conv.groups})"] if conv.transposed else []
        lines.append(f"bias = {'weight.new_zeros(len(weight))' if conv.bias is None else vector(graph, conv.bias)}")
        summed = f"weight, bias = channels_summed(weight, bias, {conv.groups})"
        lines += [term.statement("weight", "bias") if term else summed for term in moved.pooled.terms]
        # Axes whose taps all count the same are summed in one pass, and need no table.
        even = {dim: table[0][0] for dim, table in moved.taps.items() if len(table) == 1 == len(set(table[0]))}
        tables = {dim: table for dim, table in moved.taps.items() if dim not in even}
        lines += [f"weight = weight.sum({list(even)}, keepdim=True) * {math.prod(even.values())}"] if even else []
        lines += [f"weight = mix_along(weight, {dim}, taps{dim})" for dim in tables]
        lines += [f"weight = axes_to_channels(weight, {tuple(moved.totals)})"] if moved.totals else []
        lines += [f"weight = swapped(weight, {moved.groups})"] if moved.transposed else []
        self.prepare += [self._table(f"taps{dim}", table, "float64") for dim, table in tables.items()]
        if moved.sums_weights:
            self.prepare += [f"weight = limits({given}.double())", *lines, "mixed = weight.isnan().contiguous()"]
        self.prepare += [f"weight = {given}.double()", *lines]
        self.prepare += [f"weight = weight * {self.headroom}"] if self.headroom > 1 else []
        self.prepare.append(f"weight = weight.to(torch.{self.dtype}).clone(memory_format=torch.contiguous_format)")
        self.prepare.append(f"bias = (bias * {moved.pooled.count}).to(torch.{self.dtype})")

    def _input(self) -> None:
        moved = self.moved
        for dim, summed in moved.totals.items():
            if not summed.is_plain:
                self.prepare.append(self._table(f"table{dim}", summed.sums, moved.wide))
                self.kept.append(f"table{dim}")
        if moved.input_terms > 1:
            self.run += ["x_mixed = limits(x)", *self._sums("x_mixed", "float32"), "x_mixed = x_mixed.isnan()"]
        self.run += [f"x = x * {1 / self.headroom!r}"] if self.headroom > 1 else []
        self.run += self._sums("x", moved.wide)
        self.run += [f"{x} = axes_to_channels({x}, {tuple(moved.totals)})" for x in self.inputs if moved.totals]

    def _sums(self, x: str, dtype: str) -> list[str]:
        """The first sum reads `x`, once. The largest comes first, so that the others have little to read."""
        moved, wide = self.moved, f"torch.{dtype}"
        plain = [0] if moved.pooled.sizes[0] < moved.x.shape[0] else []
        plain += [dim for dim, summed in moved.totals.items() if summed.is_plain and moved.x.shape[dim] > 1]
        values = [f"{x}.sum({plain}, keepdim=True, dtype={wide})"] if plain else []
        for dim, summed in sorted(moved.totals.items(), key=lambda item: -moved.x.shape[item[0]]):
            values += [] if summed.is_plain else [f"tap_sums({x}, {dim}, *{summed.interior}, table{dim}.to({wide}))"]
        for dim, width in moved.boxes.items():
            size = moved.pooled.sizes[dim]
            boxes = f"{x}.narrow({dim}, 0, {size * width}).unflatten({dim}, {size, width})"
            values.append(f"{boxes}.sum({dim + 1}, dtype={wide})")
        return [f"{x} = {value}" for value in values]

    def _table(self, name: str, table: Table, dtype: str) -> str:
        return f"{name} = {self.region.variable(self.moved.conv.weight)}.new_tensor({table}, dtype=torch.{dtype})"

    def _dense(self, shape: tuple[int, ...], channels_last: bool = False) -> Tensor:
        return dense(shape, self.dtype, self.moved.x.device, channels_last)


def _fit(slides: list[Slide], lengths: list[int], wanted: list[int]) -> tuple[list[int], list[int], list[int]]:
    """How to cut or pad `x` where equal padding on both sides will not do, its sizes then, and the result's."""
    edges: list[int] = []
    fitted, made = [], []
    for one, length, size in zip(slides, lengths, wanted, strict=True):
        padding, span = max(-one.first, 0), (len(one.taps) - 1) * one.dilation + 1
        left = -max(one.first, 0)
        right = max(0, one.first + (size - 1) * one.stride + span - length - padding)
        edges[:0] = left, right
        fitted.append(length + left + right)
        made.append((fitted[-1] + 2 * padding - span) // one.stride + 1)
    return edges, fitted, made
