"""The steps from a projection to a head, such as a norm and a rotary embedding, as a hook.

No spelling is listed. A step is a pointwise op, a mean over a head, or an op that moves values, and the hook follows an
element's index back through them to its loads. What is no step stays outside the region, and the hook loads its result.
"""

import math
from collections.abc import Iterable, Sequence

from kopt.graph.open_sizes import varies
from kopt.rules import pointwise
from kopt.rules.draft import Function, Hook
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.pointwise import FLOATS, keeps_order
from kopt.rules.shapes import integers, power_of_two, reduced_dims

Index = tuple[str, ...]  # an expression for each dimension

_MOVES = ("slice", "select", "cat", "stack", "transpose", "permute", "expand")
_SPLITS = ("split", "split_with_sizes")


def steps_before(graph: RuleGraph, readers: Iterable[int], heads: Iterable[int], width: int) -> set[int]:
    """The steps that serve only to make these heads, of at most this width, for these readers."""
    inside, waiting, found = set(readers), set(heads), set[int]()
    while waiting:
        waiting.remove(number := max(waiting))
        private = number not in graph.outputs and inside.issuperset(graph.users[number])
        if private and number not in graph.shared and not graph.are_weights(number) and _is_step(graph, number, width):
            nodes = {number, _maker(graph, number)}
            inside, found = inside | nodes, found | nodes
            waiting.update(graph.nodes[_maker(graph, number)].reads())
    return found


def _maker(graph: RuleGraph, number: int) -> int:
    return graph.operand(number) if graph.nodes[number].op == "getitem" else number


def _is_step(graph: RuleGraph, number: int, width: int) -> bool:
    result, node = graph.nodes[number].tensor, graph.nodes[_maker(graph, number)]
    operands = [x for i in node.reads() if (x := graph.nodes[i].tensor)]
    if result is None or node.kind == "fixed" or not operands or len(operands) != len([*node.reads()]):
        return False
    for x in (result, *operands):
        last = x.shape[-1] if x.shape else 1
        if x.dtype not in FLOATS or x.device != result.device or varies(last) or last > width:
            return False
    source = operands[0].shape
    if node.name in (*_MOVES, *_SPLITS) and not keeps_order(graph, number):
        varying = [[size for size in x.shape if varies(size)] for x in (result, *operands)]
        uncut = all(sizes == varying[0] for sizes in varying) and not varies(*node.args, *node.kwargs.values())
        return node.name == "expand" or uncut
    if node.op == "aten.mean.dim":
        return reduced_dims(node, len(source)) == {len(source) - 1} and len(result.shape) == len(source) > 0
    if keeps_order(graph, number):
        regrouped = _regrouped(result.shape, source)[1]
        return not varies(regrouped) and math.prod(regrouped) <= width
    return pointwise.expression(graph, number) is not None


def _regrouped(shape: Sequence[int], source: Sequence[int]) -> tuple[int, list[int]]:
    """How many of its first sizes a reshape leaves alone, and the source's other sizes. Sizes of 1 do not count."""
    new, old = ([size for size in sizes if size != 1] for sizes in (shape, source))
    same = next((i for i, pair in enumerate(zip(new, old, strict=False)) if pair[0] != pair[1]), len(old))
    return same, old[same:]


class HeadWriter:
    """Writes `prologue(prologue_args, PART, b, h, d)`: a part's float32 values for a sequence, heads and columns.

    `h` is a column, which `d` broadcasts against, and neither may be past its size.
    """

    def __init__(self, region: Region, width: int) -> None:
        self._region, self._width, self._hook = region, width, Hook("prologue")
        self._operands: dict[int, str] = {}
        self._values: dict[tuple[int, Index], str] = {}
        self._body: list[str] = []

    def add(self, part: str, number: int) -> None:
        """The node broadcasts to [B, H, 1, columns]."""
        self._values = {}
        self._body.append(f'if PART == "{part}":')
        self._body.append(f"    value = {self._value(number, ('b', 'h', '0', 'd'))} + tl.zeros((1, 1), tl.float32)")

    def hook(self) -> Hook:
        region, hook = self._region, self._hook
        hook.prepare.insert(0, region.replay(i for i in self._operands if i in region.weight_only))
        parameters = [*hook.operands, "PART: tl.constexpr", "b", "h", "d"]
        hook.functions.append(Function(hook.name, parameters, [*self._body, "return value"]))
        return hook

    def _value(self, number: int, index: Index) -> str:
        """The name of the node's values at an index, which it is broadcast to."""
        shape = self._region.tensor(number).shape
        index = tuple("0" if size == 1 else i for size, i in zip(shape, index[len(index) - len(shape) :], strict=True))
        if (number, index) not in self._values:
            is_step = _is_step(self._region, number, self._width)
            text = self._step(number, index) if is_step else self._load(number, index)
            if not text.isidentifier():
                self._body.append(f"    t{len(self._body)} = {text}")
            self._values[number, index] = text if text.isidentifier() else f"t{len(self._body) - 1}"
        return self._values[number, index]

    def _load(self, number: int, index: Index) -> str:
        region, hook = self._region, self._hook
        if number not in self._operands:
            self._operands[number] = hook.operand(region.variable(number), number in region.weight_only)
        pairs = zip(index, region.tensor(number).stride, strict=True)
        terms = [i if step == 1 else f"{i} * {hook.size(step)}" for i, step in pairs if i != "0" and step != 0]
        return f"tl.load({' + '.join([self._operands[number], *terms])}).to(tl.float32)"

    def _step(self, number: int, index: Index) -> str:
        region, node = self._region, self._region.nodes[_maker(self._region, number)]
        source = next(node.reads())
        shape, rank = region.tensor(source).shape, len(index)
        if keeps_order(region, number):
            return self._value(source, _reshaped(index, region.tensor(number).shape, shape))
        if node.name in ("cat", "stack"):
            return self._joined(number, index)
        if node.name == "mean":
            return self._mean(source, index)
        moved, options = list(index), [i for arg in node.args[1:] for i in integers(arg)]
        if node.name == "slice" or node.name in _SPLITS:
            dim = integers(node.kwargs.get("dim", 0))[0] % rank
            step = integers(node.kwargs.get("step", 1))[0]
            moved[dim] = f"({self._start(number, shape[dim])} + {index[dim]} * {step})"
        elif node.name == "select":
            moved.insert(options[0] % len(shape), str(options[1] % shape[options[0]]))
        elif node.name == "transpose":
            moved[options[0]], moved[options[1]] = index[options[1]], index[options[0]]
        elif node.name == "permute":
            moved = [index[[dim % rank for dim in options].index(i)] for i in range(rank)]
        elif node.name != "expand":
            return str(pointwise.expression(region, number, lambda read: self._value(read, index)))
        return self._value(source, tuple(moved))

    def _start(self, number: int, size: int) -> int:
        """Of a slice, or of a split's piece, along a dimension of this size."""
        node = self._region.nodes[number]
        if node.op != "getitem":
            return slice(node.kwargs.get("start"), None).indices(size)[0]
        split, piece = self._region.nodes[self._region.operand(number)], integers(node.args[1])[0]
        sizes = integers(split.args[1])
        return sizes[0] * piece if split.name == "split" else sum(sizes[:piece])

    def _joined(self, number: int, index: Index) -> str:
        """Every piece is loaded, at an index that wraps around its size."""
        node = self._region.nodes[number]
        dim, start, text = integers(node.kwargs.get("dim", 0))[0] % len(index), 0, ""
        for piece in (i for i in node.reads() if self._region.tensor(i).numel):
            size = self._region.tensor(piece).shape[dim] if node.name == "cat" else 1
            own = [f"(({index[dim]} + {-start % size}) % {size})"] * (node.name == "cat")
            whole = size == self._region.tensor(number).shape[dim] and own
            value = self._value(piece, index if whole else (*index[:dim], *own, *index[dim + 1 :]))
            text, start = f"tl.where({index[dim]} < {start}, {text}, {value})" if text else value, start + size
        return text

    def _mean(self, source: int, index: Index) -> str:
        if any("d" in i for i in index):  # in the column, or in another mean's
            raise ValueError("a mean's rows lie along a head")
        size = self._region.tensor(source).shape[-1]
        every = f"tl.arange(0, {power_of_two(size)})[None, :]"
        column = f"tl.broadcast_to({every} % {size}, (h.shape[0], {power_of_two(size)}))"
        value = self._value(source, (*index[:-1], column))
        return f"tl.sum(tl.where({every} < {size}, {value}, 0.0), 1, keep_dims=True) / {size}"


def _reshaped(index: Index, shape: Sequence[int], source: Sequence[int]) -> Index:
    same, regrouped = _regrouped(shape, source)
    given, flat = [(i, size) for i, size in zip(index, shape, strict=True) if size != 1], "0"
    for i, size in given[same:]:
        flat = i if flat == "0" else f"({flat} * {size} + {i})"
    rest = (f"({flat} // {math.prod(regrouped[k + 1 :])} % {size})" for k, size in enumerate(regrouped))
    found = iter([*(i for i, _ in given[:same]), *rest])
    return tuple("0" if size == 1 else next(found) for size in source)
