"""Preparing many layers' weights in one launch. A live model prepares on every call, where launches are the cost."""

import itertools
import math
from collections.abc import Sequence

from msgspec import Struct

from kopt.graph.ir import Arg, Ref, Tensor
from kopt.rules.draft import Call, Draft, Function, Statement
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.pointwise import is_cast
from kopt.rules.shapes import ceil_div, power_of_two

_TILE, _LONGEST_RUN, _MOST_TAPS, _VECTOR = 2048, 256, 64, 256
_MOST_TENSORS = 96  # of one launch. Inductor's quick launcher has room for 120
_INDICES = "fct"

# The order in memory of a weight's filters, channels and taps, outermost first.
Order = tuple[int, int, int]


class Fold(Struct, frozen=True):
    """A Triton statement that updates each filter's `scale` and `shift`, with a `{}` for each per-filter operand."""

    statement: str
    operands: tuple[Arg, ...] = ()
    scales: bool = False  # whether it changes the scale


def batch_norm(graph: RuleGraph, number: int) -> Fold:
    _, gain, offset, mean, variance, _, eps = graph.nodes[number].args
    operands = 1.0 if gain is None else gain, 0.0 if offset is None else offset, mean, variance, eps
    return Fold("scale, shift = normalised(scale, shift, {}, {}, {}, {}, {})", operands, scales=True)


class _Job(Struct):
    """`body` calls the `tensors` p0, p1 and so on."""

    blocks: int
    tensors: list[str] = []
    body: list[str] = []

    def pointer(self, expression: str) -> str:
        self.tensors += [expression] * (expression not in self.tensors)
        return f"p{self.tensors.index(expression)}"


class WeightLaunches:
    """Gathers jobs. Each gives the variable that holds its result in `prepare`, once `finish` has been called."""

    def __init__(self, region: Region) -> None:
        self.region, self._jobs, self._allocations = region, list[_Job](), list[str]()
        self.needs: list[int] = []

    def weight(
        self, number: int, order: Order, dtype: str, folds: Sequence[Fold] = (), swap: bool = False, tf32_parts: int = 0
    ) -> str:
        """The node's value as [planes, three axes in `order`], times the scale of `folds`.

        `swap` exchanges its filters and channels first. In TF32, a second plane holds what rounding left.
        """
        name, tensor = self._read(number)
        sizes = [*tensor.shape[:2], math.prod(tensor.shape[2:])]
        if (tap_step := _tap_step(tensor)) is None:
            name, steps = f"{name}.contiguous()", [sizes[1] * sizes[2], sizes[2], 1]
        else:
            steps = [*tensor.stride[:2], tap_step]
        if swap:
            sizes[:2], steps[:2] = sizes[1::-1], steps[1::-1]
        tile, shape = _tile(sizes, order), [sizes[axis] for axis in order]
        job, target = self._start(math.prod(map(ceil_div, sizes, tile)), name, (max(1, tf32_parts), *shape), dtype)
        to = _offset([math.prod(shape[order.index(axis) + 1 :]) for axis in range(3)], sizes)
        job.body += [
            f"f, c, t = tile_of(block, {', '.join(map(str, (*sizes[1:], *tile)))})",
            f"inside = {' & '.join(f'({index} < {size})' for index, size in zip(_INDICES, sizes, strict=True))}",
            f"value = tl.load({job.pointer(name)} + ({_offset(steps, sizes)}), inside, 0).to(tl.float32)",
        ]
        if any(fold.scales for fold in folds):
            job.body += [*self._folded(job, folds, sizes[0]), "value *= scale"]
        store = f"p0 + ({to}), value, inside"
        job.body.append(
            f"store_tf32({store}, {math.prod(sizes)}, {tf32_parts})" if tf32_parts else f"tl.store({store})"
        )
        return target

    def vectors(
        self, like: int, filters: int, dtype: str, chains: Sequence[Sequence[Fold]], scale: bool = False
    ) -> str:
        """[1, filters]: the sum of the chains' shifts. With `scale`, a row of the last one's scale comes first."""
        job, target = self._start(ceil_div(filters, _VECTOR), self._read(like)[0], (1 + scale, filters), dtype)
        job.body += [f"f = block * {_VECTOR} + tl.arange(0, {_VECTOR})", f"total = tl.zeros(({_VECTOR},), tl.float32)"]
        for folds in chains:
            job.body += [*self._folded(job, folds, filters), "total += shift"]
        job.body += [f"tl.store(p0 + f, scale, f < {filters})"] * scale
        job.body.append(f"tl.store(p0 + {filters * scale} + f, total, f < {filters})")
        return target

    def finish(self, draft: Draft) -> None:
        """Gives the draft a function for each distinct job, and for each launch a kernel that shares out programs.

        The draft's `prepare` must have replayed the nodes `needs`.
        """
        functions, kernels = dict[tuple[str, ...], Function](), list[Function]()
        draft.prepare += self._allocations
        for jobs, tensors in self._launches():
            body: list[Statement] = ["block = tl.program_id(0)"]
            first = 0
            for job in jobs:
                function = Function(f"weight_job{len(functions)}", ["block", *_pointers(len(job.tensors))], job.body)
                arguments = [f"block - {first}", *(f"p{tensors.index(tensor)}" for tensor in job.tensors)]
                own = f"(block >= {first}) & (block < {first + job.blocks})"
                body.append(Call(functions.setdefault(tuple(job.body), function).name, arguments, when=own))
                first += job.blocks
            kernels.append(Function(f"prepare_weights{len(kernels)}", _pointers(len(tensors)), body))
            draft.prepare.append(Call(kernels[-1].name, [*tensors, "num_stages=1"], grid=f"({first},)"))
        draft.kernels = [*draft.kernels, *["conv.kernels.weights"] * bool(kernels)]
        draft.functions = [*draft.functions, *functions.values(), *kernels]

    def _launches(self) -> list[tuple[list[_Job], list[str]]]:
        launches: list[tuple[list[_Job], list[str]]] = []
        for job in self._jobs:
            if not launches or len({*launches[-1][1], *job.tensors}) > _MOST_TENSORS:
                launches.append(([], []))
            jobs, tensors = launches[-1]
            jobs.append(job)
            tensors += [tensor for tensor in job.tensors if tensor not in tensors]
        return launches

    def _start(self, blocks: int, like: str, shape: tuple[int, ...], dtype: str) -> tuple[_Job, str]:
        target = f"made{len(self._jobs)}"
        self._allocations.append(f"{target} = {like}.new_empty({shape}, dtype=torch.{dtype})")
        self._jobs.append(_Job(blocks, [target]))
        return self._jobs[-1], target

    def _read(self, number: int) -> tuple[str, Tensor]:
        """A job casts as it loads and stores, so it does autocast's work too."""
        if is_cast(self.region, number):
            number = self.region.operand(number)
        self.needs.append(number)
        return self.region.variable(number), self.region.tensor(number)

    def _folded(self, job: _Job, folds: Sequence[Fold], filters: int) -> list[str]:
        def operand(arg: Arg) -> str:
            if not isinstance(arg, Ref):
                return repr(arg)
            name, tensor = self._read(arg.node)
            step = sum(step for size, step in zip(tensor.shape, tensor.stride, strict=True) if size > 1)
            return f"per_filter({job.pointer(name)}, f, {filters}, {step})"

        return ["scale, shift = 1.0, 0.0", *(fold.statement.format(*map(operand, fold.operands)) for fold in folds)]


def _pointers(count: int) -> list[str]:
    return [f"p{i}" for i in range(count)]


def _tap_step(tensor: Tensor) -> int | None:
    """The stride of the taps taken as one axis, if they have one."""
    dims = [(size, step) for size, step in zip(tensor.shape[2:], tensor.stride[2:], strict=True) if size > 1]
    even = all(outer == size * step for (_, outer), (size, step) in itertools.pairwise(dims))
    return (dims[-1][1] if dims else 0) if even else None


def _tile(sizes: Sequence[int], order: Order) -> list[int]:
    """All of a few taps, which are usually read side by side; then as long a run as fits of what is written so."""
    tile = [1, 1, min(_MOST_TAPS, power_of_two(sizes[2]))]
    for axis in (axis for axis in reversed(order) if axis != 2):
        tile[axis] = min(_LONGEST_RUN, power_of_two(sizes[axis]), _TILE // math.prod(tile))
    return tile


def _offset(steps: Sequence[int], sizes: Sequence[int]) -> str:
    wide = ".to(tl.int64)" * (sum(size * step for size, step in zip(sizes, steps, strict=True)) >= 2**30)
    return " + ".join(f"{index}{wide} * {step}" for index, step in zip(_INDICES, steps, strict=True))
