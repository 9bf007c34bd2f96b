"""One spatial axis of a convolution and the sums after it: which inputs meet which taps, and how often."""

import math
from collections import defaultdict

from msgspec import Struct

from kopt.rules.convolution import Convolution

Table = tuple[tuple[int, ...], ...]


class Window(Struct, frozen=True):
    """result[j] = sum(counts[o] * y[j * stride + o]) for j < size, where y is the convolution's output."""

    size: int
    counts: tuple[int, ...] = (1,)
    stride: int = 1

    def pooled(self, width: int, stride: int) -> "Window":
        counts = [0] * (len(self.counts) + (width - 1) * self.stride)
        for place in range(width):
            for offset, count in enumerate(self.counts):
                counts[place * self.stride + offset] += count
        return Window((self.size - width) // stride + 1, tuple(counts), self.stride * stride)


class Total(Struct, frozen=True):
    """An axis that is summed to one value.

    The input's `interior` (start, stop, period) is summed first. The table `sums` then gives what each distinct tap
    meets, and the table `taps` gives that tap's weight.
    """

    interior: tuple[int, int, int]
    sums: Table
    taps: Table

    @property
    def is_plain(self) -> bool:
        """Every input counts the same."""
        return self.sums == ((1,),)


class Slide(Struct, frozen=True):
    """result[j] = sum(weight[i] * x[j * stride + first + i * dilation]). The table `taps` gives the weights."""

    first: int
    stride: int
    dilation: int
    taps: Table


def total(conv: Convolution, axis: int, window: Window, length: int) -> Total | None:
    """None where the result reads nothing but padding."""
    reads, none = _reads(conv, axis, window), (0,) * conv.kernel[axis]
    rows = [reads.get(i, none) for i in range(length)]
    start, stop, period = _interior(rows, conv.stride[axis])
    columns = list(zip(*rows[:start], *rows[start : start + period], *rows[stop:], strict=True))
    factors = [math.gcd(*column) for column in columns]
    units = [tuple(n // (factor or 1) for n in column) for column, factor in zip(columns, factors, strict=True)]
    sums = tuple(dict.fromkeys(unit for unit in units if any(unit)))
    taps = tuple(tuple(factor * (unit == row) for unit, factor in zip(units, factors, strict=True)) for row in sums)
    return Total((start, stop, period), sums, taps) if sums else None


def slide(conv: Convolution, axis: int, window: Window) -> Slide | None:
    """None unless one forward convolution does it with no zeros among its taps, through which a NaN would spread."""
    step = conv.stride[axis]
    reads = _reads(conv, axis, window)
    if not reads or (conv.transposed and window.stride % step):
        return None
    first = min(reads)
    dilation = math.gcd(*(i - first for i in reads)) or 1
    if max(reads) - first != (len(reads) - 1) * dilation:
        return None
    stride = window.stride // step if conv.transposed else window.stride * step
    return Slide(first, stride, dilation, tuple(reads[i] for i in sorted(reads)))


def _reads(conv: Convolution, axis: int, window: Window) -> dict[int, tuple[int, ...]]:
    """For the first result: how often each position of the input, or of its padding, meets each tap."""
    step, padding, gap = conv.stride[axis], conv.padding[axis], conv.dilation[axis]
    found: dict[int, list[int]] = defaultdict(lambda: [0] * conv.kernel[axis])
    for offset, count in enumerate(window.counts):
        for tap in range(conv.kernel[axis] if count else 0):
            shift = tap * gap - padding
            position, missed = divmod(offset - shift, step) if conv.transposed else (offset * step + shift, 0)
            if not missed:
                found[position][tap] += count
    return {position: tuple(counts) for position, counts in found.items()}


def _interior(rows: list[tuple[int, ...]], stride: int) -> tuple[int, int, int]:
    """The periodic stretch around the middle that leaves the fewest distinct positions."""
    found = []
    for period in range(1, min(len(rows), 4 * stride) + 1):
        start = (len(rows) - period) // 2
        stop = start + period
        while start and rows[start - 1] == rows[start - 1 + period]:
            start -= 1
        while stop < len(rows) and rows[stop] == rows[stop - period]:
            stop += 1
        found.append((start, stop - (stop - start) % period, period))
    return min(found, key=lambda run: run[0] - run[1] + run[2])
