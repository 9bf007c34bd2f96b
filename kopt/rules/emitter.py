"""A pointwise ATen chain as a Triton function, for any kernel to call on its blocks."""

import math
from collections.abc import Callable, Sequence

from msgspec import Struct, structs

from kopt.graph.ir import Node, Ref, Tensor
from kopt.rules import pointwise
from kopt.rules.chains import is_pointwise
from kopt.rules.draft import Function, Hook
from kopt.rules.matching import Region
from kopt.rules.pointwise import BATCH_NORM, FLOATS, keeps_order

_CHEAP = ("add", "sub", "rsub", "mul", "div", "neg", "reciprocal", "rsqrt", "sqrt", "_to_copy")


class _Term(Struct, frozen=True):
    """index // inner % size * stride. The outermost term of an index needs no `size`, and has 0."""

    inner: int
    size: int
    stride: int


def emit(region: Region, name: str, values: Sequence[int], result: int, axes: Sequence[int]) -> Hook:
    """`name(v0, ..., name_args, i0, ..., n0, ...)`, which gives node `result` from blocks of the nodes `values`.

    `axes` tile the result in row-major order. The function takes an index block and a size for each, which must
    broadcast together, and loads all else that it needs. Where an index is past its size, the result is arbitrary.
    """
    if math.prod(axes) != region.tensor(result).numel:
        raise ValueError(f"axes {tuple(axes)} do not tile {region.tensor(result).shape}")
    writer = _Writer(region, name, values, axes)
    returned = writer.block(result, region.tensor(result).shape)
    hook, parameters = writer.hook, [f"v{i}" for i in range(len(values))]
    parameters += [*hook.operands, *(f"{letter}{axis}" for letter in "in" for axis in range(len(axes)))]
    hook.functions.append(Function(name, parameters, [*writer.body, f"return {returned}"]))
    hook.prepare.insert(0, region.replay(i for i in writer.loaded if writer.is_early(i)))
    hook.run[:0] = [region.replay(i for i in writer.loaded if not writer.is_early(i))] if hook.run else []
    return hook


def no_epilogue() -> Hook:
    """For a kernel with three axes whose blocks stay as they are."""
    return Hook("epilogue", [Function("epilogue", ["v0", "i0", "i1", "i2", "n0", "n1", "n2"], ["return v0"])])


def offset(
    tensor: Tensor, shape: Sequence[int], axes: Sequence[int], wide: bool = True, size: Callable[[int], str] = str
) -> tuple[str, list[int]]:
    """Where `tensor`, broadcast to `shape`, holds the element at `i0, i1, ...`; and the axes that this depends on."""
    steps = [0] * (len(shape) - len(tensor.shape))
    steps += [step if n > 1 else 0 for n, step in zip(tensor.shape, tensor.stride, strict=True)]
    dims = _merged(shape, steps)
    indices = [f"tl.cast(i{axis}, tl.int64)" if wide else f"i{axis}" for axis in range(len(axes))]
    if (terms := _terms(dims, axes)) is not None:
        used = [axis for axis in range(len(axes)) if terms[axis]]
    else:  # its dimensions cut across the axes
        used = [axis for axis, n in enumerate(axes) if n > 1]
        flat = " + ".join(f"tl.cast(i{a}, tl.int64) * {size(math.prod(axes[a + 1 :]))}" for a in used)
        indices = [f"({flat})"]
        terms = _terms(dims, [math.prod(axes)]) or []
    parts = [
        index + "".join(f" {op} {size(n)}" for op, n in (("//", t.inner), ("%", t.size), ("*", t.stride)) if n > 1)
        for index, group in zip(indices, terms, strict=True)
        for t in group
    ]
    return " + ".join(parts) or "0", used


def _merged(shape: Sequence[int], steps: Sequence[int]) -> list[tuple[int, int]]:
    dims: list[tuple[int, int]] = []
    for size, step in zip(shape, steps, strict=True):
        if size > 1 and dims and dims[-1][1] == size * step:
            dims[-1] = (dims[-1][0] * size, step)
        elif size > 1:
            dims.append((size, step))
    return dims


def _terms(dims: Sequence[tuple[int, int]], axes: Sequence[int]) -> list[list[_Term]] | None:
    left, found = list(dims), []
    for length in reversed(axes):
        inner, terms = 1, []
        while inner < length:
            size, step = left.pop()
            taken = min(size, length // inner)
            if size % taken or length // inner % taken:
                return None
            if taken < size:
                left.append((size // taken, step * taken))
            if step:
                terms.append(_Term(inner, taken if inner * taken < length else 0, step))
            inner *= taken
        found.append(terms[::-1])
    return found[::-1]


class _Writer:
    def __init__(self, region: Region, name: str, values: Sequence[int], axes: Sequence[int]) -> None:
        self._region, self._axes = region, axes
        self._weight_only = region.weight_only
        self._blocks = {number: f"v{i}" for i, number in enumerate(values)}
        self._fed = set(values)
        for number, node in enumerate(region.nodes):
            if self._fed.intersection(node.reads()):
                self._fed.add(number)
        data = [i for i in region.inputs if i not in self._weight_only]
        self._data = min(data, key=lambda i: region.tensor(i).device == "cpu")
        self._loads: dict[tuple[str, str], str] = {}
        self._vectors: dict[str, str] = {}
        self.body: list[str] = []
        self.hook = Hook(name)
        self.loaded: list[int] = []

    def is_early(self, number: int) -> bool:
        """Whether `prepare` makes this operand."""
        return number in self._weight_only and self._is_on_device(number)

    def _is_on_device(self, number: int) -> bool:
        return self._region.tensor(number).device == self._region.tensor(self._data).device

    def block(self, number: int, shape: Sequence[int]) -> str:
        """The name of a block of this node, as an operand of an op whose result has `shape`."""
        region, node = self._region, self._region.nodes[number]
        if number in self._blocks:
            return self._blocks[number]
        if self._is_cheap_vector(number):
            return self._assign(str(pointwise.expression(region, number, lambda read: self.block(read, shape))))
        if number in self._weight_only or not is_pointwise(region, number, math.prod(self._axes)):
            if number in self._fed:
                raise ValueError(f"the emitter cannot write node {number} ({node.op})")
            return self._load(number, region.tensor(number), shape)
        own = region.tensor(number).shape
        if node.op == "getitem":
            expression = self._batch_norm(region.nodes[next(node.reads())], own)
        elif keeps_order(region, number):
            read = next(node.reads())
            return self.block(read, region.tensor(read).shape)
        else:
            expression = str(pointwise.expression(region, number, lambda read: self.block(read, own)))
        self._blocks[number] = f"t{number}"
        self.body.append(f"t{number} = {expression}")
        return f"t{number}"

    def _is_cheap_vector(self, number: int) -> bool:
        """Arithmetic on weights along one axis costs a block almost nothing, and a live model a launch in `prepare`."""
        node = self._region.nodes[number]
        if (
            number not in self._weight_only
            or node.name not in _CHEAP
            or pointwise.expression(self._region, number) is None
        ):
            return False
        alike = all(self._is_on_device(i) and self._region.tensor(i).dtype in FLOATS for i in (number, *node.reads()))
        return alike and sum(size > 1 for size in self._region.tensor(number).shape) <= 1

    def _assign(self, expression: str) -> str:
        if expression not in self._vectors:
            self._vectors[expression] = f"u{len(self._vectors)}"
            self.body.append(f"{self._vectors[expression]} = {expression}")
        return self._vectors[expression]

    def _batch_norm(self, node: Node, shape: Sequence[int]) -> str:
        assert node.op == BATCH_NORM
        x, *parameters = (arg.node if isinstance(arg, Ref) else None for arg in node.args[:5])
        assert x is not None

        def channels(number: int) -> str:
            vector, ones = self._region.tensor(number), (1,) * (len(shape) - 2)
            along = structs.replace(vector, shape=(*vector.shape, *ones), stride=(*vector.stride, *ones))
            return self._load(number, along, shape)

        gain, shift, mean, variance = (None if i is None else channels(i) for i in parameters)
        scale = self._assign(f"{gain or 1.0} * tl.rsqrt({variance} + {self._region.literal(node.args[6])})")
        return f"({self.block(x, shape)} - {mean}) * {scale}" + f" + {shift}" * bool(shift)

    def _load(self, number: int, tensor: Tensor, shape: Sequence[int]) -> str:
        expression, early = self._region.variable(number), self.is_early(number)
        if not self._is_on_device(number):  # a number on the CPU, which needs no copy this way
            expression = f"{self._region.variable(self._data)}.new_ones((), dtype=torch.float32) * {expression}"
        extent = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride, strict=True))
        at, used = offset(tensor, shape, self._axes, not early or extent >= 2**30, self.hook.size)
        if (expression, at) not in self._loads:
            operand, block = self.hook.operand(expression, early), f"s{len(self.loaded)}"
            self.loaded.append(number)
            inside = " & ".join(f"(i{axis} < n{axis})" for axis in used)
            where = f"{operand} + ({at}), {inside}, 0" if used else operand
            self.body.append(f"{block} = tl.load({where}).to(tl.float32)")
            self._loads[expression, at] = block
        return self._loads[expression, at]
