"""Sums, means and average pools of a convolution, moved into its input and its weights."""

import math
from collections.abc import Iterator

from kopt.bundle.schema import Environment
from kopt.graph.ir import Graph, Tensor
from kopt.graph.printing import variable
from kopt.graph.regions import Cutter, extract
from kopt.rules import conv as conv_rules
from kopt.rules import cudnn, source
from kopt.rules.algebra import costs, infinities, remainder
from kopt.rules.algebra.channels import vector
from kopt.rules.algebra.pooling import Pooled, stages
from kopt.rules.algebra.remainder import Rewrite, dense, reshaped_to
from kopt.rules.algebra.windows import Slide, Table, Total, slide, total
from kopt.rules.convolution import Convolution, as_convolution
from kopt.rules.cudnn.stretches import stretches
from kopt.rules.hardware import power_of_two
from kopt.rules.proposal import Proposal

# Up to this many terms, multiply-and-sum fused with its neighbours takes less time than a call to BLAS.
_THIN = 2**22
_LARGEST_TABLE = 2**14


def propose(cutter: Cutter, environment: Environment) -> Iterator[Proposal]:
    for number in range(len(cutter.graph.nodes)):
        plan = _plan(cutter, number)
        if plan is None or not plan.pays_in(environment) or not (site := cutter.cut(plan.pooled.nodes)):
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
    wide, own = (_Writer(plan, dtype, environment) for dtype in (plan.wide, plan.x.dtype))
    if not plan.kept:
        return [wide.product()]
    if plan.x.dtype == "float16" and plan.input_terms > 1:
        return [wide.plain()]  # it has no range to spare for a sum of the input
    rewrite = own.convolution()
    # `direct_conv` is no more accurate than ATen's float32, so it must not displace the wide form.
    every = (*conv_rules.RULES, *cudnn.RULES) if environment.device == "cuda" else ()
    rules = [rule for rule in every if rule is not conv_rules.direct.propose]
    found = list(rewrite.delegated(rules, environment))
    triton = [(text, True) for text, inner in found if inner.uses_triton][:1]
    library = [(text, rewrite.uses_triton) for text, inner in found if not inner.uses_triton][:1]
    fast = triton + (library or [own.plain()])
    return fast if triton or plan.wide == plan.x.dtype else [*fast, wide.plain()]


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
        pooled = any(windows[dim].counts != (1,) or windows[dim].stride > 1 for dim in self.kept)
        if self.transposed and (pooled or not self.conv.transposed):
            return False
        return self.flops <= self.conv.flops(self.graph)

    def pays_in(self, environment: Environment) -> bool:
        """Each table takes a pass that writes the weights in float64, or what its sums leave of them."""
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

    def __init__(self, plan: _Plan, dtype: str, environment: Environment) -> None:
        self.plan, self.dtype, self.spoils = plan, dtype, infinities.spoil_file(environment)
        self.result = plan.graph.tensor(plan.pooled.nodes[-1])
        self.biased = plan.conv.bias is not None or any(term and term.op == "+" for term in plan.pooled.terms)
        # Unless `dtype` has far more range, the input is scaled down first: a channel of fill values must not overflow.
        roomy = dtype == "float64" or plan.x.dtype == "float16"
        self.headroom = 1 if roomy else power_of_two(plan.input_terms)
        self.prepare = source.replay(plan.graph, sorted(plan.graph.weight_only()))
        self.kept = ["mixed"] * plan.sums_weights
        self.inputs = ["x", *["x_mixed"] * (plan.input_terms > 1)]
        self.run = [f"x = {variable(plan.graph, plan.conv.x)}"]
        self._weights()
        self._input()

    def product(self) -> tuple[str, bool]:
        plan, groups = self.plan, self.plan.groups
        thin = math.prod(plan.pooled.sizes) * plan.channels // groups <= _THIN
        run = [*self.run, f"a, b = by_group(x, {groups}), weight.unflatten(0, ({groups}, -1))"]
        flags = {"a": f"by_group(x_mixed, {groups})"} if plan.input_terms > 1 else {}
        flags |= {"b": "mixed.view(b.shape)"} if plan.sums_weights else {}
        run += [f"{name}_mixed = {value}" for name, value in flags.items()]
        run += [*infinities.product(thin, f"torch.{self.dtype}", flags), "y = y.transpose(0, 1).flatten(1)"]
        run += [*(["y = y + bias"] if self.biased else []), reshaped_to(self.result)]
        parts = source.entry_points(plan.graph, self.prepare, [*self.kept, "weight", *["bias"] * self.biased], run)
        files = ["folding", "layout", "signs", *[self.spoils] * (bool(flags) and not thin)]
        return source.module(f"The {plan.summary}.", parts, files), "spoil_triton" in files

    def plain(self) -> tuple[str, bool]:
        """A CPU starts each sum from the bias, and then rounds every term at the bias's size."""
        return self.convolution(bias_last=self.biased and self.dtype == "float32").plain()

    def convolution(self, bias_last: bool = False) -> Rewrite:
        plan, conv, sizes = self.plan, self.plan.conv, self.plan.pooled.sizes
        lengths = [sizes[dim] if dim in plan.boxes else plan.x.shape[dim] for dim in plan.kept]
        made = [sizes[dim] for dim in plan.kept]
        run = list(self.run)
        if plan.transposed:
            given = (conv.stride, conv.padding, conv.dilation, conv.output_padding)
            stride, padding, dilation, extra = (tuple(each[dim - 2] for dim in plan.kept) for each in given)
            weight = (plan.channels, sizes[1] // plan.groups, *plan.kernel)
        else:
            slides = [plan.slides[dim] for dim in plan.kept]
            stride, dilation = tuple(x.stride for x in slides), tuple(x.dilation for x in slides)
            padding, extra = tuple(max(-x.first, 0) for x in slides), (0,) * len(slides)
            weight = (sizes[1], plan.channels // plan.groups, *plan.kernel)
            edges, lengths, made = _fit(slides, lengths, made)
            run += [f"{name} = torch.constant_pad_nd({name}, {edges})" for name in self.inputs if any(edges)]
        x = plan.x
        if len(run) > 1 or self.dtype != x.dtype:
            run.append(f"x = x.to(torch.{self.dtype}).contiguous()")
            # This has Inductor store the sums once. It would otherwise write a copy for each kernel that takes them.
            run += ["x = x.as_strided(x.shape, x.stride())"] if plan.input_terms > 1 else []
            x = self._dense((sizes[0], plan.channels, *lengths))
        crop = ", ".join(f":{sizes[dim]}" for dim in plan.kept)
        result = self._dense((*sizes[:2], *made), channels_last=x.stride[1] == 1 < x.shape[1])
        settings = (stride, padding, dilation, plan.transposed, extra, plan.groups)
        inner = remainder.convolution(x, self._dense(weight), self.biased and not bias_last, settings, result)
        meetings = ["x_mixed, infinite"] * (plan.input_terms > 1) + ["x, mixed"] * plan.sums_weights
        after = [f"y = spoiled_convolution(y, {operands}, {settings})" for operands in meetings]
        after += [f"y = y[..., {crop}]"] if made != [sizes[dim] for dim in plan.kept] else []
        after += [f"y = y + bias.view(-1{', 1' * len(made)})"] if bias_last else []
        after.append(reshaped_to(self.result))
        prepare, kept = list(self.prepare), [*self.kept, *["bias"] * bias_last]
        if plan.input_terms > 1:
            prepare.append("infinite = weight.isinf()")
            kept.append("infinite")
        return Rewrite(plan.graph, plan.summary, prepare, kept, run, inner, after, self.spoils if meetings else None)

    def _weights(self) -> None:
        plan, graph, conv = self.plan, self.plan.graph, self.plan.conv
        given = variable(graph, conv.weight)
        lines = [f"weight = swapped(weight, {conv.groups})"] if conv.transposed else []
        lines.append(f"bias = {'weight.new_zeros(len(weight))' if conv.bias is None else vector(graph, conv.bias)}")
        summed = f"weight, bias = channels_summed(weight, bias, {conv.groups})"
        lines += [term.statement("weight", "bias") if term else summed for term in plan.pooled.terms]
        # Axes whose taps all count the same are summed in one pass, and need no table.
        even = {dim: table[0][0] for dim, table in plan.taps.items() if len(table) == 1 == len(set(table[0]))}
        tables = {dim: table for dim, table in plan.taps.items() if dim not in even}
        lines += [f"weight = weight.sum({list(even)}, keepdim=True) * {math.prod(even.values())}"] if even else []
        lines += [f"weight = mix_along(weight, {dim}, taps{dim})" for dim in tables]
        lines += [f"weight = axes_to_channels(weight, {tuple(plan.totals)})"] if plan.totals else []
        lines += [f"weight = swapped(weight, {plan.groups})"] if plan.transposed else []
        self.prepare += [self._table(f"taps{dim}", table, "float64") for dim, table in tables.items()]
        if plan.sums_weights:
            self.prepare += [f"weight = limits({given}.double())", *lines, "mixed = weight.isnan().contiguous()"]
        self.prepare += [f"weight = {given}.double()", *lines]
        self.prepare += [f"weight = weight * {self.headroom}"] if self.headroom > 1 else []
        self.prepare.append(f"weight = weight.to(torch.{self.dtype}).clone(memory_format=torch.contiguous_format)")
        self.prepare.append(f"bias = (bias * {plan.pooled.count}).to(torch.{self.dtype})")

    def _input(self) -> None:
        plan = self.plan
        for dim, summed in plan.totals.items():
            if not summed.is_plain:
                self.prepare.append(self._table(f"table{dim}", summed.sums, plan.wide))
                self.kept.append(f"table{dim}")
        if plan.input_terms > 1:
            self.run += ["x_mixed = limits(x)", *self._sums("x_mixed", "float32"), "x_mixed = x_mixed.isnan()"]
        self.run += [f"x = x * {1 / self.headroom!r}"] if self.headroom > 1 else []
        self.run += self._sums("x", plan.wide)
        self.run += [f"{x} = axes_to_channels({x}, {tuple(plan.totals)})" for x in self.inputs if plan.totals]

    def _sums(self, x: str, dtype: str) -> list[str]:
        """The first sum reads `x`, once. The largest comes first, so that the others have little to read."""
        plan, wide = self.plan, f"torch.{dtype}"
        plain = [0] if plan.pooled.sizes[0] < plan.x.shape[0] else []
        plain += [dim for dim, summed in plan.totals.items() if summed.is_plain and plan.x.shape[dim] > 1]
        values = [f"{x}.sum({plain}, keepdim=True, dtype={wide})"] if plain else []
        for dim, summed in sorted(plan.totals.items(), key=lambda item: -plan.x.shape[item[0]]):
            values += [] if summed.is_plain else [f"tap_sums({x}, {dim}, *{summed.interior}, table{dim}.to({wide}))"]
        for dim, width in plan.boxes.items():
            size = plan.pooled.sizes[dim]
            boxes = f"{x}.narrow({dim}, 0, {size * width}).unflatten({dim}, {size, width})"
            values.append(f"{boxes}.sum({dim + 1}, dtype={wide})")
        return [f"{x} = {value}" for value in values]

    def _table(self, name: str, table: Table, dtype: str) -> str:
        return f"{name} = {variable(self.plan.graph, self.plan.conv.weight)}.new_tensor({table}, dtype=torch.{dtype})"

    def _dense(self, shape: tuple[int, ...], channels_last: bool = False) -> Tensor:
        return dense(shape, self.dtype, self.plan.x.device, channels_last)


def _fit(slides: list[Slide], lengths: list[int], wanted: list[int]) -> tuple[list[int], list[int], list[int]]:
    """How to cut or pad `x` where equal padding on both sides will not do, its sizes then, and the result's."""
    edges: list[int] = []
    fitted, made = [], []
    for moved, length, size in zip(slides, lengths, wanted, strict=True):
        padding, span = max(-moved.first, 0), (len(moved.taps) - 1) * moved.dilation + 1
        left = -max(moved.first, 0)
        right = max(moved.first + (size - 1) * moved.stride + span - length - padding, 0)
        edges[:0] = left, right
        fitted.append(length + left + right)
        made.append((fitted[-1] + 2 * padding - span) // moved.stride + 1)
    return edges, fitted, made
