"""Huge values that leave eager's outputs as they were must leave the candidate's too.

A line is one index along one dimension of an input: a sample, a row of pixels, a column, a channel or a filter. In the
draw, every input is 0 on the same lines. So when one line is made huge, it meets zeros wherever its dimension is summed
over, and elsewhere it reaches few outputs. Eager shows which, and those are not judged. The others keep the reference
and the yardstick of the draw without huge values, which is why one set of float64 runs serves every line.
"""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kopt.gates.numerics.domains import Domain
from kopt.gates.numerics.draws import LINE, derive
from kopt.graph import tensors

Attempt = Callable[[Sequence[Tensor]], tuple[list[Tensor], str | None]]
Eager = Callable[[Sequence[Tensor]], list[Tensor]]

_POWER = 40  # more than two float16 halves can span
_WIDE = (torch.float32, torch.bfloat16, torch.float64)
_PROBES = 16  # eager runs, one for each line
_APART = 4  # the most times that a candidate takes the draw, less one
_MOST_REACHED, _MOST_REACHED_TOGETHER = 1 / 2, 7 / 8  # of an output
_FEW_VALUES = 64  # so few can stay the same by luck, as behind a ReLU


@dataclass(frozen=True)
class Line:
    """Along `dim` of these inputs. For each output, a mask that broadcasts says what it `reaches`."""

    inputs: tuple[int, ...]
    dim: int
    reaches: tuple[Tensor, ...] = ()


@dataclass(frozen=True)
class HugeLines:
    """Lines that are huge together, in a draw whose first `data` inputs are not weights."""

    lines: tuple[Line, ...]
    domains: Sequence[Domain]
    data: int
    seed: int

    def __str__(self) -> str:
        places = (f"dimension {line.dim} of input {i}" for line in self.lines for i in line.inputs)
        return f"with values 2^{_POWER} times larger at index {LINE} along {' and '.join(places)}"

    @property
    def reaches(self) -> list[Tensor]:
        masks = zip(*(line.reaches for line in self.lines), strict=True)
        return [functools.reduce(operator.or_, each) for each in masks]

    @contextlib.contextmanager
    def inflated(self, inputs: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """Data changes in place, as a copy might not fit. A weight is a new tensor, so that it is prepared anew."""
        weights = {i for line in self.lines for i in line.inputs if i >= self.data}
        given = [tensors.copy(x) if i in weights else x for i, x in enumerate(inputs)]
        with contextlib.ExitStack() as undo:
            for i, dim in ((i, line.dim) for line in self.lines for i in line.inputs):
                values = tensors.distinct(given[i]).select(dim, LINE)
                undo.callback(values.copy_, values.clone())
                source = tensors.generator(derive(self.seed, i, dim), values.device)
                values.normal_(0, 2**_POWER * self.domains[i].size, generator=source)
            yield given

    def beside(self, attempt: Attempt, right: Sequence[Tensor]) -> Attempt:
        """`attempt` with the huge values. The outputs that they reach give way to the `right` ones without them."""

        def run(inputs: Sequence[Tensor]) -> tuple[list[Tensor], str | None]:
            with self.inflated(inputs) as given:
                outputs, fault = attempt(given)
            return list(itertools.starmap(torch.where, zip(self.reaches, right, outputs, strict=True))), fault

        return run


def find(inputs: Sequence[Tensor], domains: Sequence[Domain], data: int, seed: int, eager: Eager) -> list[HugeLines]:
    """What to try on a draw's inputs, which are not the real ones.

    A kernel may take another path for all of its work once it sees one wide row. So columns, and lines that meet only
    zeros, are tried apart: each by itself, or each input's if they are many. Samples, rows and filters go together.
    """

    def huge(*lines: Line) -> HugeLines:
        return HugeLines(lines, domains, data, seed)

    if not (probes := list(itertools.islice(_lines(inputs, domains, data), _PROBES))):
        return []
    plain = eager(inputs)
    noise = list(map(_noise, plain, eager(inputs)))
    apart: dict[tuple[int, ...], list[Line]] = {}
    together: list[Line] = []
    for probe in probes:
        with huge(probe).inflated(inputs) as given:
            line = Line(probe.inputs, probe.dim, tuple(map(_reach, plain, eager(given), noise)))
        share, first = _least_share(line.reaches), line.inputs[0]
        is_sample = first < data and line.dim == 0 and inputs[first].dim() > 2
        is_column = 0 < line.dim == inputs[first].dim() - 1
        if (share == 0 and not is_sample) or (share < 1 and is_column):
            apart.setdefault(line.inputs, []).append(line)
        elif _least_share(huge(*together, line).reaches) <= _MOST_REACHED_TOGETHER:
            together.append(line)
    each = [[line] for lines in apart.values() for line in lines]
    groups = each if len(each) <= _APART else list(apart.values())[:_APART]
    return [huge(*lines) for lines in (*groups, together) if lines]


def _lines(inputs: Sequence[Tensor], domains: Sequence[Domain], data: int) -> Iterator[Line]:
    """Data before weights, and larger inputs first. Of weights with one shape, only the first comes early.

    Vectors of one length go together: a norm's gain makes nothing huge while its input and its mean are 0.
    """
    operands: dict[object, list[int]] = {}
    for i in sorted(range(len(inputs)), key=lambda i: (i >= data, -inputs[i].numel())):
        if domains[i].is_unconstrained and inputs[i].dtype in _WIDE:
            shape = tensors.distinct(inputs[i]).shape
            operands.setdefault(shape if i >= data else i, []).append(i)
    firsts = [tuple(same if inputs[same[0]].dim() == 1 else same[:1]) for same in operands.values()]
    others = [(i,) for same in operands.values() if inputs[same[0]].dim() != 1 for i in same[1:]]
    for operand in (*firsts, *others):
        sizes = tensors.distinct(inputs[operand[0]]).shape
        yield from (Line(operand, dim) for dim, size in enumerate(sizes) if size > LINE)


def _noise(first: Tensor, second: Tensor) -> float:
    """How far two eager runs are apart, where atomics reorder a sum."""
    if tensors.same_bits(first, second) or not first.is_floating_point():
        return 0.0
    return float((first - second).nan_to_num_(0, 0, 0).abs_().max())


def _reach(plain: Tensor, inflated: Tensor, noise: float) -> Tensor:
    """The fewest whole slices, along any one dimension, that hold every change. All, if those are over half."""
    changed = (plain != inflated) & ~(plain.isnan() & inflated.isnan())
    if noise:
        changed &= ~((plain - inflated).abs_() <= 2 * noise)
    if not changed.any():
        return changed.new_zeros(())
    masks = []
    for dim, size in enumerate(changed.shape):
        others = [other for other in range(changed.dim()) if other != dim]
        hit = changed.any(dim=others, keepdim=True) if others else changed
        if changed.numel() < _FEW_VALUES * size:
            first, last = hit.flatten().nonzero()[[0, -1], 0].tolist()
            hit.narrow(dim, first, last - first + 1).fill_(True)
        masks.append(hit)
    return min((mask for mask in masks if _share(mask) <= _MOST_REACHED), key=_share, default=changed.new_ones(()))


def _share(mask: Tensor) -> float:
    return int(mask.count_nonzero()) / mask.numel()


def _least_share(masks: Sequence[Tensor]) -> float:
    return min(map(_share, masks))
