"""Sums, means and average pools of a convolution, moved into its input and its weights."""

import math
from collections.abc import Iterator

from kopt.bundle.schema import Environment
from kopt.graph.ir import Graph, Tensor
from kopt.graph.printing import variable
from kopt.graph.regions import Cutter, extract
from kopt.rules import conv as conv_rules
from kopt.rules import cudnn, source
from kopt.rules.algebra import remainder
from kopt.rules.algebra.channels import vector
from kopt.rules.algebra.pooling import Pooled, stages
from kopt.rules.algebra.remainder import Rewrite, dense, reshaped_to
from kopt.rules.algebra.windows import Slide, Table, Total, slide, total
from kopt.rules.convolution import Convolution, as_convolution
from kopt.rules.cudnn.stretches import stretches
from kopt.rules.proposal import Proposal

# Up to this many terms, multiply-and-sum fused with its neighbours takes less time than a call to BLAS.
_THIN = 2**22
_LARGEST_TABLE = 2**14


def propose(cutter: Cutter, environment: Environment) -> Iterator[Proposal]:
    for number in range(len(cutter.graph.nodes)):
        plan = _plan(cutter, number)
        if plan is None or not (site := cutter.cut(plan.pooled.nodes)):
            continue
        plan = _plan(Cutter(extract(cutter.graph, site)), len(site.inputs) + site.nodes.index(number))
        assert plan is not None
        # Alone, the library would write the whole result. A longer stretch has other layers to gain on.
        outdone = frozenset([("channels_last", number)] if _stands_alone(cutter, number) else [])
        for text, uses_triton in _sources(plan, environment):
            yield Proposal("pool_first", site, text, plan.summary, uses_triton, beats_floor=True, outdoes=outdone)


def _stands_alone(cutter: Cutter, number: int) -> bool:
    others = (i for nodes in stretches(cutter) if number in nodes for i in nodes if i != number)
    return not any(as_convolution(cutter.graph, i) for i in others)


def _sources(plan: "_Plan", environment: Environment) -> list[tuple[str, bool]]:
    """A convolution that remains is tried in its own type too: that is faster, and often accurate enough."""
    if not plan.kept:
        return [(_Writer(plan, plan.wide).product(), False)]
    if plan.x.dtype == "float16" and (plan.totals or plan.boxes or plan.pooled.sizes[0] < plan.x.shape[0]):
        return [(_Writer(plan, plan.wide).plain(), False)]  # a sum of the input can overflow where its mean does not
    own = _Writer(plan, plan.x.dtype).convolution()
    # `direct_conv` is no more accurate than ATen's float32, so it must not displace the wide form.
    every = (*conv_rules.RULES, *cudnn.RULES) if environment.device == "cuda" else ()
    rules = [rule for rule in every if rule is not conv_rules.direct.propose]
    found = [(text, inner.uses_triton) for text, inner in own.delegated(rules, environment)]
    triton, aten = ([pair for pair in found if pair[1] == wanted][:1] for wanted in (True, False))
    fast = triton + (aten or [(_Writer(plan, plan.x.dtype).plain(), False)])
    if triton or plan.wide == plan.x.dtype:
        return fast
    return [*fast, (_Writer(plan, plan.wide).plain(), False)]


def _plan(cutter: Cutter, number: int) -> "_Plan | None":
    """For the longest chain that saves work."""
    conv = as_convolution(cutter.graph, number)
    if conv is None or number in cutter.weight_only:
        return None
    if any(i is not None and i not in cutter.weight_only for i in (conv.weight, conv.bias)):
        return None
    whole = cutter.graph.tensor(number).numel
    smaller = [pooled for pooled in stages(cutter, conv) if math.prod(pooled.sizes) < whole]
    return next(filter(_Plan.pays, (_Plan(cutter.graph, conv, pooled) for pooled in reversed(smaller))), None)


class _Plan:
    """Each spatial axis, by its dimension: summed away (`totals`), or `kept` by the convolution that remains.

    That is a forward one where every kept axis has a `slide`. Along `boxes` it has one tap, and the input is pooled.
    """

    def __init__(self, graph: Graph, conv: Convolution, pooled: Pooled) -> None:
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
            elif window.size > 1 and (moved := slide(conv, axis, window)):
                if moved.stride > 1 and moved == Slide(0, moved.stride, 1, ((1,),) * moved.stride):
                    self.boxes[axis + 2], moved = moved.stride, Slide(0, 1, 1, ((1,),))
                self.slides[axis + 2] = moved
        self.transposed = len(self.slides) < len(self.kept)
        if self.transposed:
            self.slides, self.boxes = {}, {}
        self.channels = self.x.shape[1] * math.prod(len(summed.sums) for summed in self.totals.values())
        self.kernel = [conv.kernel[dim - 2] if self.transposed else len(self.slides[dim].taps) for dim in self.kept]

    def pays(self) -> bool:
        windows, tables = self.pooled.windows, [summed.sums for summed in self.totals.values()]
        if len(self.totals) + len(self.kept) < self.conv.rank:
            return False
        if any(len(table) * len(table[0]) > _LARGEST_TABLE for table in tables):
            return False
        pooled = any(windows[dim].counts != (1,) or windows[dim].stride > 1 for dim in self.kept)
        if self.transposed and (pooled or not self.conv.transposed):
            return False
        places = math.prod((self.x.shape if self.transposed else self.pooled.sizes)[dim] for dim in self.kept)
        terms = math.prod(self.pooled.sizes[:2]) * places * math.prod(self.kernel) * self.channels // self.groups
        return 2 * terms <= self.conv.flops(self.graph)

    @property
    def summary(self) -> str:
        shapes = ("x".join(map(str, shape)) for shape in (self.graph.tensor(self.conv.node).shape, self.pooled.sizes))
        return "sums from {} to {} taken before the convolution".format(*shapes)


class _Writer:
    """Collects the statements that make `x`, `weight` and `bias` in `dtype`, with summed axes moved into channels."""

    def __init__(self, plan: _Plan, dtype: str) -> None:
        self.plan, self.dtype = plan, dtype
        self.result = plan.graph.tensor(plan.pooled.nodes[-1])
        self.biased = plan.conv.bias is not None or any(term and term.op == "+" for term in plan.pooled.terms)
        self.prepare = source.replay(plan.graph, sorted(plan.graph.weight_only()))
        self.tables: list[str] = []
        self.run = [f"x = {variable(plan.graph, plan.conv.x)}"]
        self._weights()
        self._input()

    def product(self) -> str:
        plan = self.plan
        thin = math.prod(plan.pooled.sizes) * plan.channels // plan.groups <= _THIN
        self.run.append(f"y = grouped_product(x.to(torch.{self.dtype}), weight, {plan.groups}, {thin})")
        self.run += [*(["y = y + bias"] if self.biased else []), reshaped_to(self.result)]
        prepared = [*self.tables, "weight", *(["bias"] if self.biased else [])]
        parts = source.entry_points(plan.graph, self.prepare, prepared, self.run)
        return source.module(f"The {plan.summary}.", parts, kernels=("folding", "layout"))

    def plain(self) -> str:
        """A CPU starts each sum from the bias, and then rounds every term at the bias's size."""
        return self.convolution(bias_last=self.biased and self.dtype == "float32").plain()

    def convolution(self, bias_last: bool = False) -> Rewrite:
        plan, conv, sizes = self.plan, self.plan.conv, self.plan.pooled.sizes
        lengths = [sizes[dim] if dim in plan.boxes else plan.x.shape[dim] for dim in plan.kept]
        made = [sizes[dim] for dim in plan.kept]
        if plan.transposed:
            given = (conv.stride, conv.padding, conv.dilation, conv.output_padding)
            stride, padding, dilation, extra = (tuple(each[dim - 2] for dim in plan.kept) for each in given)
            weight = (plan.channels, sizes[1] // plan.groups, *plan.kernel)
        else:
            slides = [plan.slides[dim] for dim in plan.kept]
            stride, dilation = tuple(x.stride for x in slides), tuple(x.dilation for x in slides)
            padding, extra = tuple(max(-x.first, 0) for x in slides), (0,) * len(slides)
            weight = (sizes[1], plan.channels // plan.groups, *plan.kernel)
            lengths, made = self._fit(slides, lengths, made)
        x = plan.x
        if len(self.run) > 1 or self.dtype != x.dtype:
            self.run.append(f"x = x.to(torch.{self.dtype}).contiguous()")
            x = self._dense((sizes[0], plan.channels, *lengths))
        crop = ", ".join(f":{sizes[dim]}" for dim in plan.kept)
        after = [f"y = y[..., {crop}]"] if made != [sizes[dim] for dim in plan.kept] else []
        result = self._dense((*sizes[:2], *made), channels_last=x.stride[1] == 1 < x.shape[1])
        settings = (stride, padding, dilation, plan.transposed, extra, plan.groups)
        inner = remainder.convolution(x, self._dense(weight), self.biased and not bias_last, settings, result)
        after += [f"y = y + bias.view(-1{', 1' * len(made)})"] if bias_last else []
        after.append(reshaped_to(self.result))
        kept = [*self.tables, "bias"] if bias_last else self.tables
        return Rewrite(plan.graph, plan.summary, self.prepare, kept, self.run, inner, after)

    def _fit(self, slides: list[Slide], lengths: list[int], wanted: list[int]) -> tuple[list[int], list[int]]:
        """Cuts or pads `x` where equal padding on both sides will not do. Returns its sizes, and the result's."""
        edges: list[int] = []
        fitted, made = [], []
        for moved, length, size in zip(slides, lengths, wanted, strict=True):
            padding, span = max(-moved.first, 0), (len(moved.taps) - 1) * moved.dilation + 1
            left = -max(moved.first, 0)
            right = max(moved.first + (size - 1) * moved.stride + span - length - padding, 0)
            edges[:0] = left, right
            fitted.append(length + left + right)
            made.append((fitted[-1] + 2 * padding - span) // moved.stride + 1)
        self.run += [f"x = torch.constant_pad_nd(x, {edges})"] if any(edges) else []
        return fitted, made

    def _weights(self) -> None:
        plan, graph, conv = self.plan, self.plan.graph, self.plan.conv
        lines = [f"weight = {variable(graph, conv.weight)}.double()"]
        lines += [f"weight = swapped(weight, {conv.groups})"] if conv.transposed else []
        lines.append(f"bias = {'weight.new_zeros(len(weight))' if conv.bias is None else vector(graph, conv.bias)}")
        summed = f"weight, bias = channels_summed(weight, bias, {conv.groups})"
        lines += [term.statement("weight", "bias") if term else summed for term in plan.pooled.terms]
        tables = {dim: x.taps for dim, x in plan.totals.items()} | {dim: x.taps for dim, x in plan.slides.items()}
        lines += [f"weight = mix_along(weight, {dim}, weight.new_tensor({table}))" for dim, table in tables.items()]
        lines += [f"weight = axes_to_channels(weight, {tuple(plan.totals)})"] if plan.totals else []
        lines += [f"weight = swapped(weight, {plan.groups})"] if plan.transposed else []
        lines.append(f"weight = weight.to(torch.{self.dtype}).clone(memory_format=torch.contiguous_format)")
        self.prepare += [*lines, f"bias = (bias * {plan.pooled.count}).to(torch.{self.dtype})"]

    def _input(self) -> None:
        """The first sum reads `x`, once. The largest comes first, so that the others have little to read."""
        plan, wide = self.plan, f"torch.{self.plan.wide}"
        plain = [0] if plan.pooled.sizes[0] < plan.x.shape[0] else []
        plain += [dim for dim, summed in plan.totals.items() if summed.is_plain and plan.x.shape[dim] > 1]
        self.run += [f"x = x.sum({plain}, keepdim=True, dtype={wide})"] if plain else []
        for dim, summed in sorted(plan.totals.items(), key=lambda item: -plan.x.shape[item[0]]):
            if not summed.is_plain:
                self.run.append(f"x = tap_sums(x, {dim}, *{summed.interior}, {self._table(dim, summed.sums)})")
        for dim, width in plan.boxes.items():
            size = plan.pooled.sizes[dim]
            boxes = f"x.narrow({dim}, 0, {size * width}).unflatten({dim}, {size, width})"
            self.run.append(f"x = {boxes}.sum({dim + 1}, dtype={wide})")
        self.run += [f"x = axes_to_channels(x, {tuple(plan.totals)})"] if plan.totals else []

    def _table(self, dim: int, table: Table) -> str:
        self.prepare.append(f"table{dim} = weight.new_tensor({table}, dtype=torch.{self.plan.wide})")
        self.tables.append(f"table{dim}")
        return self.tables[-1]

    def _dense(self, shape: tuple[int, ...], channels_last: bool = False) -> Tensor:
        return dense(shape, self.dtype, self.plan.x.device, channels_last)
