"""The inputs that gate 2 tries. Each is made on the device from a seed, with the real input's strides."""

import functools
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from kopt.gates.numerics import slots
from kopt.gates.numerics.domains import Domain, domains, takes_huge_values
from kopt.gates.numerics.planted import Planted
from kopt.graph import tensors
from kopt.graph.ir import Graph

REAL, RANDOM, UNEVEN, PLANTED = "real inputs", "random 2", "uneven rows", "planted NaN"
WEIGHTS, TIES, HUGE_LINE = "redrawn weights", "ties", "huge column or weight"
LOWERED, ZEROS, MASKED, PAST_FLOAT16 = "shifted down", "zeros", "masked scores", "past float16"
INFINITY, INFINITIES = "infinity of one sign", "infinities of both signs"

LINE = 1  # the index that is made huge. Many models read the first or the last token alone, which must not be all zeros

# A draw's strength: in full, milder, and then within the range of the real values.
_STRENGTHS = (1.0, 0.5, 0.0)
_OWN_STRENGTHS = {
    **dict.fromkeys((REAL, PAST_FLOAT16, INFINITY, INFINITIES), (1.0,)),
    **dict.fromkeys(("negated", LOWERED, ZEROS, MASKED), (1.0, 0.0)),
}

# Where each draw writes, if not in the middle.
_SLOTS = {REAL: "", "random 1": slots.SCATTERED, RANDOM: slots.LAST, "random 3": slots.FIRST}

# The powers of two by which each dtype is scaled up, scaled down, shifted (in spreads), and by which rows differ.
_POWERS = {torch.float16: (5, -6, 4, 4), torch.bfloat16: (8, -13, 4, 10)}
_WIDE_POWERS = (8, -13, 8, 10)
_OVERFLOWS_EXP = 128
_OVERFLOWS_FLOAT16 = 2**17
_INFINITE_INPUTS = 3  # as many as attention has
_LEAST_WEIGHT = 2.0**-8  # of its tensor's size, beside an infinity


def derive(seed: int, *names: object) -> int:
    """A seed for one purpose, from which the build's cannot be guessed."""
    return int.from_bytes(hashlib.sha256(repr((seed, *names)).encode()).digest()[:4])


def strengths(name: str) -> tuple[float, ...]:
    return _OWN_STRENGTHS.get(name, _STRENGTHS)


class Draws:
    """The draws of one region. Weights stay real in most. `positions` are those of `Slots`, if the region writes."""

    def __init__(
        self, graph: Graph, real: Sequence[Tensor], positions: Mapping[str, Mapping[int, Tensor]] = {}
    ) -> None:
        self.graph, self.real, self._positions = graph, list(real), positions
        self.data = sum(graph.nodes[i].kind == "data" for i in graph.inputs)

    @functools.cached_property
    def domains(self) -> list[Domain]:
        return domains(self.graph, self.real)

    def names(self) -> list[str]:
        names = [REAL, "random 1", RANDOM, "random 3"]
        if any(found.kind == "numbers" for found in self.domains[: self.data]):
            names += ["negated", "scaled up", "scaled down", "shifted", UNEVEN, PLANTED, LOWERED, ZEROS]
            if any(found.scores for found in self.domains[: self.data]):
                names.append(MASKED)
            if takes_huge_values(self.graph):
                names.append(PAST_FLOAT16)
            if not all("float" in self.graph.tensor(i).dtype for i in self.graph.outputs):
                names.append(TIES)
        names += [WEIGHTS] * (self.data < len(self.real))
        return [*names, *[INFINITY, INFINITIES] * bool(self._may_be_infinite()), HUGE_LINE]

    def make(self, name: str, seed: int, strength: float = 1.0) -> list[Tensor]:
        """The inputs of a draw. Those that it leaves alone are the real tensors themselves."""
        drawn = list(self.real)
        for i in range(0 if name == REAL else len(drawn) if name == WEIGHTS else self.data):
            # Neighbouring inputs go opposite ways, or their product would be positive again.
            form = "shifted" if name == LOWERED and i % 2 else name
            drawn[i] = _redraw(drawn[i], self.domains[i], form, derive(seed, i), strength)
        if moved := self._positions.get(_SLOTS.get(name, slots.MIDDLE)):
            # As eager accepted them: indices that were reordered as well might meet in one slot.
            kept = {i: self.real[i] for some in self._positions.values() for i in some} | dict(moved)
            drawn = [x if self.domains[i].kind == "mask" else kept.get(i, x) for i, x in enumerate(drawn)]
        for i, found in enumerate(self.domains if name in (HUGE_LINE, INFINITY, INFINITIES) else ()):
            if found.is_unconstrained and name == HUGE_LINE and strength == 1:
                drawn[i] = _without_lines(drawn[i] if i < self.data else tensors.copy(drawn[i]))
            elif found.is_unconstrained and name != HUGE_LINE and i >= self.data:
                drawn[i] = _away_from_zero(drawn[i], _LEAST_WEIGHT * found.size)
        return drawn

    def plant(self, name: str, inputs: Sequence[Tensor], seed: int, axis: int = 0) -> tuple[Planted, ...]:
        """Puts a draw's NaNs or infinities in its data, in the first or last slice along `axis`: both are checked."""

        def place(i: int, end: int) -> tuple[int, ...]:
            sizes = tensors.once(inputs[i]).shape
            lead = axis if name == PLANTED else next((d for d in range(axis, len(sizes)) if sizes[d] > 1), axis)
            return tuple((derive(seed, i, dim) if dim > lead else end) % size for dim, size in enumerate(sizes))

        planted = []
        if name == PLANTED:
            numbers = (i for i, found in enumerate(self.domains[: self.data]) if found.kind == "numbers")
            planted = [Planted(i, place(i, -1), math.nan) for i in numbers]
        elif name == INFINITY:  # at either end in turn, so that one input's NaNs do not cover the next one's
            planted = [Planted(i, place(i, n % 2 - 1), math.inf) for n, i in enumerate(self._may_be_infinite())]
        elif name == INFINITIES:  # side by side in a row, and -inf by itself
            i = max(reversed(self._may_be_infinite()), key=lambda i: inputs[i].numel())
            last = place(i, -1)
            beside = (*last[:-1], (last[-1] - 1) % inputs[i].shape[-1]) if last else last
            values = {place(i, 0): -math.inf, beside: -math.inf, last: math.inf}
            planted = [Planted(i, position, value) for position, value in values.items()]
        for one in planted:
            inputs[one.input][one.position] = one.value
        return tuple(planted)

    def _may_be_infinite(self) -> list[int]:
        """The largest data inputs. Complex ones are left out, since each way to multiply them gives other NaNs."""
        found = [i for i in range(self.data) if self.domains[i].kind == "numbers" and not self.real[i].is_complex()]
        return sorted(found, key=lambda i: -self.real[i].numel())[:_INFINITE_INPUTS]


def _redraw(real: Tensor, found: Domain, name: str, seed: int, strength: float) -> Tensor:
    reorders = name.startswith("random") or name == WEIGHTS
    if found.ones and reorders and name != "random 1":
        found = Domain("mask")
    if found.kind == "fixed" or (found.kind != "numbers" and not (reorders and strength and real.dim())):
        return real
    made = tensors.blank(real)
    values, old = tensors.as_real(tensors.distinct(made)), tensors.as_real(tensors.distinct(real))
    generator = tensors.generator(seed, real.device)
    if found.kind == "indices" or (found.kind == "mask" and name == "random 1"):
        values.copy_(old.flip(-1))
    elif found.kind == "mask":
        values.fill_(found.low).masked_fill_(_mask(values, generator, name == "random 3"), found.high)
    else:
        _numbers(values, old, found, name, strength, generator)
        if found.positive:
            values.abs_()
        if not strength and found.low < found.high:
            values.clamp_(found.low, found.high)
        if found.blocked is not None:
            values.masked_fill_(old <= found.blocked, found.blocked)
    return made


def _numbers(values: Tensor, old: Tensor, found: Domain, name: str, strength: float, source: torch.Generator) -> None:
    up, down, shift, uneven = (power * strength for power in _POWERS.get(values.dtype, _WIDE_POWERS))
    normal: Callable[[float, float], Tensor] = functools.partial(values.normal_, generator=source)
    if not strength or name == "random 1":
        normal(found.mean, found.spread)
    elif name == "negated":
        values.copy_(old).neg_()
    elif name == "random 3":
        values.uniform_(-2 * found.size, 2 * found.size, generator=source)
    elif name == "scaled up":
        normal(0, 2**up * max(found.size, 1))
    elif name == "scaled down":
        normal(0, 2**down * min(found.size, 1))
    elif name in ("shifted", LOWERED):
        mean = max(2**shift * found.spread, _OVERFLOWS_EXP**strength)
        # Twice as far down, so that their sum is negative too.
        normal(-2 * mean if name == LOWERED else mean, mean / 2**shift)
    elif name == PAST_FLOAT16:
        normal(0, _OVERFLOWS_FLOAT16 * max(found.size, 1))
    elif name == ZEROS:
        _clear(normal(0, found.size), source)
    elif name == MASKED and found.scores:
        # The last row alone: under a causal mask, an earlier one could be left with no key.
        torch.atleast_2d(normal(0, found.size))[..., -1, : values.shape[-1] * 3 // 4] = -math.inf
    elif name == UNEVEN:
        rows = values.shape if values.dim() < 2 else (*values.shape[:-1], 1)
        powers = torch.empty(rows, device=values.device).uniform_(-uneven, uneven, generator=source)
        normal(0, found.size).mul_(powers.exp2_())
    elif name == TIES:
        normal(0, 1).clamp_(-1, 1).round_().mul_(2 ** round(math.log2(found.size)))
    else:
        normal(0, found.size)


def _clear(values: Tensor, source: torch.Generator) -> None:
    """Zeroes scattered values, and whole samples, rows and columns: the first, and one that differs among inputs."""
    values.masked_fill_(torch.empty_like(values, dtype=torch.bool).bernoulli_(0.25, generator=source), 0)
    for dim, size in enumerate(values.shape):
        if size > 1:
            values.select(dim, 0).zero_()
        if size > 4:
            values.select(dim, source.initial_seed() % size).zero_()


def _without_lines(tensor: Tensor) -> Tensor:
    """Zeroes one line along each dimension, and the same in each half, third and quarter, such as an LSTM's gates."""
    values = tensors.distinct(tensor)
    for dim, size in enumerate(values.shape):
        for parts in (1, 2, 3, 4):
            if size > LINE and size % parts == 0 and (parts == 1 or size >= 4 * parts):
                values.unflatten(dim, (parts, -1)).select(dim + 1, LINE).zero_()
    return tensor


def _away_from_zero(weight: Tensor, least: float) -> Tensor:
    """A weight of 0 would hide what becomes of an infinity, and a tiny one may round to 0 once a norm is folded in."""
    made = tensors.copy(weight)
    values = tensors.as_real(tensors.distinct(made))
    values.copy_(values.abs().clamp_(min=least).copysign_(values))
    return made


def _mask(like: Tensor, source: torch.Generator, opens_high: bool) -> Tensor:
    """Random, with both values in every row. Every other row opens with a long run, as left padding does."""
    width = like.shape[-1]
    mask = torch.empty(like.numel() // width, width, dtype=torch.bool, device=like.device).bernoulli_(generator=source)
    mask[::2, : width * 3 // 4] = opens_high
    if width > 1:
        mask[:, -2], mask[:, -1] = False, True
    return mask.view(like.shape)
