"""A sum or mean of a linear op's result, taken over its operands instead: sum(a @ b) = sum(a) @ sum(b)."""

import math
from collections.abc import Iterator

from kopt.graph.open_sizes import varies
from kopt.rules.algebra import costs, infinities
from kopt.rules.algebra.affine import Affine, Chain, follow
from kopt.rules.draft import Draft
from kopt.rules.linear import Linear, as_linear, linears
from kopt.rules.matching import Region, RuleGraph

_BATCH, _ROWS, _COLUMNS = range(3)
# Up to this many rows or columns, a product is bound by memory, and multiply-and-sum needs no widened copy.
_THIN = 4
# bfloat16 is summed in float32, which has no more range. Scaled by this, a column of fill values cannot overflow.
_HEADROOM = 2.0**-20


def reduce_first(graph: RuleGraph) -> Iterator[Draft]:
    for linear in linears(graph):
        chain = follow(graph, linear)
        if chain and _movable(graph, chain) and _pays(graph, linear, chain) and (region := graph.region(chain.nodes)):
            yield _draft(region, region.inner(linear.node))


def _movable(graph: RuleGraph, chain: Chain) -> bool:
    """It saves work, each scale belongs to one operand, and `prepare` spreads no weight over a size that varies."""
    mixed = any(s.op != "+" and s.differs(graph, _ROWS) and s.differs(graph, _COLUMNS) for s in chain.steps)
    weights = [step for step in chain.steps if step.node in graph.weight_only]
    spread = [sizes for step in weights for i, sizes in enumerate(step.groups) if step.differs(graph, i)]
    return chain.count(_ROWS) * chain.count(_COLUMNS) > 1 and not mixed and not varies(spread)


def _is_thin(graph: RuleGraph, linear: Linear, chain: Chain) -> bool:
    return min(linear.sizes(graph)[group] // chain.count(group) for group in (_ROWS, _COLUMNS)) <= _THIN


def _pays(graph: RuleGraph, linear: Linear, chain: Chain) -> bool:
    """A weight is summed as it is read. What is left of it is written and read again, in a type twice as wide."""
    result = graph.tensor(linear.node)
    operands = ((linear.left, _ROWS), (linear.right, _COLUMNS))
    left = sum(graph.tensor(i).nbytes / chain.count(group) for i, group in operands if i in graph.weight_only)
    saved = costs.product_bytes(graph.environment, result.dtype, 2 * result.numel * linear.sizes(graph)[3])
    return _is_thin(graph, linear, chain) or costs.pays(graph.environment, saved + 2 * result.nbytes, 4 * left)


class _Writer:
    """Collects `prepare` and `run` for: result = gain * (a * scales) @ (b * scales).T + offset + constant + rest.

    `offset` depends on weights alone, and `rest` is the data that is added, such as a residual.
    """

    def __init__(self, region: Region, linear: Linear, chain: Chain) -> None:
        self.region, self.linear, self.chain = region, linear, chain
        self.weight_only = region.weight_only
        narrow = region.tensor(linear.node).dtype in ("float16", "bfloat16")
        self.wide = "torch.float32" if narrow else "torch.float64"
        self.thin = _is_thin(region, linear, chain)
        needed = [linear.left, linear.right, *(step.node for step in chain.steps if step.node is not None)]
        names = ((_ROWS, "rows"), (_COLUMNS, "columns"))
        over = " and ".join(f"{chain.count(group)} {name}" for group, name in names if chain.summed[group])
        summary = f"{region.nodes[chain.nodes[-1]].name} over {over} taken before the {region.nodes[linear.node].name}"
        kernels = ["algebra.kernels.sums", "algebra.kernels.signs"]
        kernels += [] if self.thin else [infinities.kernel_file(region.environment)]
        self.draft = Draft(region, summary, kernels=kernels, beats_floor=True)
        self.prepare, self.run = self.draft.prepare, self.draft.run
        self.prepare.append(region.replay(self.weight_only.intersection(needed)))
        self.scales: dict[int, list[str]] = {_ROWS: [], _COLUMNS: []}
        self.gain, self.constant, self.has_offset, self.has_rest = 1.0, 0.0, False, False

    def apply(self, step: Affine) -> None:
        if step.node is None and step.op == "+":
            self.constant += step.number
        elif step.node is None:
            factor = step.number if step.op == "*" else 1 / step.number
            self.gain, self.constant = self.gain * factor, self.constant * factor
            self.prepare += [f"offset = offset * {factor!r}"] if self.has_offset else []
            self.run += [f"rest = rest * {factor!r}"] if self.has_rest and factor != 1 else []
        elif step.node not in self.weight_only:
            value = f"{step.number!r} * spread({self.region.variable(step.node)}, {step.groups}, {self.wide})"
            self.run.append(f"rest = rest + {value}" if self.has_rest else f"rest = {value}")
            self.has_rest = True
        else:
            # Sizes that it does not follow are left out, so that `prepare` holds for any count of rows.
            groups = tuple(g if step.differs(self.region, i) else (1,) * len(g) for i, g in enumerate(step.groups))
            value = f"spread({self.region.variable(step.node)}, {groups})"
            if step.op == "+":
                self._add(value if step.number == 1 else f"{step.number!r} * {value}")
            else:
                self._scale(step, value if step.op == "*" else f"1 / {value}")

    def _add(self, term: str) -> None:
        self.prepare.append(f"offset = offset + {term}" if self.has_offset else f"offset = {term}")
        self.has_offset = True

    def _scale(self, step: Affine, value: str) -> None:
        name = f"scale{sum(map(len, self.scales.values()))}"
        self.prepare.append(f"{name} = {value}")
        self.prepare += [f"offset = offset * {name}"] if self.has_offset else []
        if self.has_rest:
            self.draft.keep(f"rest_{name}", f"{name}.to({self.wide})")
            self.run.append(f"rest = rest * rest_{name}")
        if self.constant:
            self._add(f"{self.constant!r} * {name}")
            self.constant = 0.0
        sides = [group for group in (_ROWS, _COLUMNS) if step.differs(self.region, group)]
        side = sides[0] if sides else max((_ROWS, _COLUMNS), key=self.chain.count)
        self.scales[side].append(name if side == _ROWS else f"{name}.mT")

    def fold(self, value: str, group: int, axis: int, dtype: str) -> str:
        if not self.chain.summed[group]:
            return value
        return f"fold({value}, {axis}, {self.chain.groups[group]}, {self.chain.summed[group]}, {dtype})"

    def operand(self, name: str, number: int, group: int) -> None:
        """Sets `name` to the operand as [batch, rows or columns, K], scaled and summed, and flags its mixed sums."""
        value = self.region.variable(number) + ("" if group == _ROWS else ".mT")
        value += "[None]" if len(self.region.tensor(number).shape) == 2 else ""
        scale = " * ".join(self.scales[group])
        mixed = f"{self.fold(f'limits({name})', group, 1, 'torch.float32')}.isnan()"
        if number in self.weight_only:
            self.prepare.append(f"{name} = {value} * {scale}" if scale else f"{name} = {value}")
            if self.chain.summed[group]:
                self.draft.keep(f"{name}_mixed", mixed)
            folded = self.fold(name, group, 1, "torch.float64")
            self.draft.keep(name, f"{folded}.to({self.wide})" if scale or folded != name or not self.thin else name)
            return
        if scale:
            self.draft.keep(f"{name}_scale", f"({scale}).to({self.wide})")
        self.run.append(f"{name} = {value} * {name}_scale" if scale else f"{name} = {value}")
        if self.chain.summed[group]:
            room = _HEADROOM if self.region.tensor(number).dtype == "bfloat16" else 1
            self.run.append(f"{name}_mixed = {mixed}")
            self.run.append(f"{name} = {self.fold(name + f' * {room!r}' * (room != 1), group, 1, self.wide)}")
            self.gain /= room

    def finish(self) -> None:
        last = self.chain.nodes[-1]
        count = math.prod(map(self.chain.count, range(3)))
        divisor = count if self.region.nodes[last].name == "mean" else 1
        summed = [name for name, group in (("a", _ROWS), ("b", _COLUMNS)) if self.chain.summed[group]]
        self.run += infinities.product(self.thin, self.wide, summed)
        self.run += [f"y = {self.fold('y', _BATCH, 0, self.wide)}"] if self.chain.summed[_BATCH] else []
        self.run += [f"y = y * {self.gain!r}"] if self.gain != 1 else []
        self.run += [f"y = y + {self.constant!r} * {count}"] if self.constant else []
        if self.has_offset:
            steps = [step for step in self.chain.steps if step.node in self.weight_only]
            varying = [i for i in range(3) if any(step.differs(self.region, i) for step in steps)]
            self.prepare += [f"offset = {self.fold('offset', i, i, 'torch.float64')}" for i in varying]
            self.draft.keep("offset", f"offset.to({self.wide})")
            self.run.append(f"y = y + offset * {count // math.prod(map(self.chain.count, varying))}")
        if self.has_rest:
            # The rows first: they are usually the most, and the rest is then read once.
            axes = [i for i in (_ROWS, _COLUMNS, _BATCH) if self.chain.summed[i]]
            self.run += [f"rest = {self.fold('rest', i, i, self.wide)}" for i in axes]
            self.run.append("y = y + rest")
        self.run += [f"y = y / {divisor}"] if divisor != 1 else []
        result = self.region.tensor(last)
        self.run.append(f"return y.to(torch.{result.dtype}).contiguous().view({result.shape})")


def _draft(region: Region, number: int) -> Draft:
    linear = as_linear(region, number)
    chain = follow(region, linear) if linear else None
    assert linear is not None and chain is not None
    writer = _Writer(region, linear, chain)
    for step in chain.steps:
        writer.apply(step)
    writer.operand("a", linear.left, _ROWS)
    writer.operand("b", linear.right, _COLUMNS)
    writer.finish()
    return writer.draft
