"""Runs an ATen graph in float64: the reference of gates 2 and 3."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, fx

from kopt._torch.serving.ops import OpOverload, schema_of
from kopt._torch.serving.recurrent import RECURRENT_OPS
from kopt._torch.serving.tracing import autocast_off
from kopt._torch.serving.triton_launches import functional_launch
from kopt.gates.numerics.float64_convolution import convolve
from kopt.gates.numerics.float64_grouped import multiply_groups
from kopt.graph import tensors

aten: Any = torch.ops.aten

# 8-bit floats stay: a model that rounds to them means it.
WIDER = dict.fromkeys((torch.float16, torch.bfloat16, torch.float32, torch.float64), torch.float64)
WIDER |= dict.fromkeys((torch.complex64, torch.complex128), torch.complex128)

_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_MASKING = (aten.where, aten.masked_fill, aten.tril, aten.triu)
_SCORES_AT_ONCE = 2**26


def widen(tensor: Tensor) -> Tensor:
    """A float64 copy, in which a broadcast dimension still takes no memory."""
    return tensors.once(tensor).to(WIDER[tensor.dtype], copy=True).expand(tensor.shape)


class Jitter:
    """Widens tensors, and moves each value by up to `roundings` roundings of its own dtype.

    With `by_value`, equal values move together, so that an exact tie stays one.
    """

    def __init__(self, seed: int, roundings: float = 1.0, by_value: bool = False) -> None:
        self.seed, self.roundings, self.by_value = seed, roundings, by_value
        self._generator = functools.cache(functools.partial(tensors.generator, seed))

    def __call__(self, tensor: Tensor) -> Tensor:
        if tensors.is_whole(tensor):
            return widen(tensor)
        once, size = tensors.once(tensor), self.roundings * torch.finfo(tensor.dtype).eps / 2
        wide = torch.empty_like(once, dtype=WIDER[tensor.dtype])
        factors = tensors.as_real(wide)  # and then the values, so that a large weight is in float64 only once
        if self.by_value:
            phase = tensors.as_real(wide.copy_(once)).view(torch.int64) % 1_000_003
            factors.copy_(phase).mul_(1 + self.seed % 65_521).sin_().mul_(size).add_(1)
        else:
            factors.uniform_(1 - size, 1 + size, generator=self._generator(wide.device))
        factors.mul_(tensors.as_real(once))
        return wide.expand(tensor.shape)


class Float64(fx.Interpreter):
    """One run of a functional ATen graph whose nodes have `meta["val"]`.

    `promote` widens an input at its first use, and dead values are freed, so a large model is never in float64 at
    once. `share` is the part of the traced rows that the inputs hold. With `leaky`, masks let NaN through.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        promote: Callable[[Tensor], Tensor] = widen,
        share: Fraction = Fraction(1),
        leaky: bool = False,
    ) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.promote, self.share, self.leaky = promote, share, leaky
        self.writes: list[tuple[Tensor, Tensor]] = []  # an input, and the float64 value that it was given
        self.given: dict[fx.Node, Any] = {}
        self._widened: set[fx.Node] = set()

    def __call__(self, *inputs: Any) -> list[Any]:
        self.given = dict(zip(self.graph.find_nodes(op="placeholder"), inputs, strict=True))
        with torch.no_grad(), autocast_off():
            return list(self.run(*inputs))

    def run_node(self, node: fx.Node) -> Any:
        op: Any = node.target
        if node.op != "call_function" or op is operator.getitem:
            return super().run_node(node)
        if op is aten.copy_.default and node.args[0] in self.given:
            target, value = self.given[node.all_input_nodes[0]], self._wide(node.all_input_nodes[-1])
            self.writes.append((target, value))
            return target.copy_(value)
        if op is functional_launch:  # it has no float64 form, but its inputs are jittered like any others
            fx.map_arg(node.kwargs, self._wide)
        if not _has_wide_form(node):
            return self._as_traced(node)
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._wide)
        args, kwargs = fx.node.map_aggregate(
            (args, kwargs), lambda x: WIDER.get(x, x) if isinstance(x, torch.dtype) else x
        )
        try:
            with _float64_by_default():
                return self._call(node, list(args), dict(kwargs))
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except RuntimeError:  # how ATen says that an op has no float64 kernel; any other fault recurs below
            return self._as_traced(node)

    def _wide(self, node: fx.Node) -> Any:
        value = self.env[node]
        if isinstance(value, Tensor) and value.dtype in WIDER and node not in self._widened:
            if node in self.given:
                value = self.promote(value)
            elif value.dtype != WIDER[value.dtype]:
                value = widen(value)
            self._widened.add(node)
            self.env[node] = value
        return value

    def _as_traced(self, node: fx.Node) -> Any:
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: conform(self.env[x], x.meta.get("val")))
        op: Any = node.target
        return op(*args, **kwargs)

    def _call(self, node: fx.Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        op: Any = node.target
        packet = op.overloadpacket
        if op in _RESHAPES:  # the math form of attention, for one, has other strides than the traced kernel
            return args[0].reshape(self._reshaped(args[0], node))
        if op is aten.expand.default and self.share != 1:
            return args[0].expand(_expanded(args[0], node, self.share))
        if op is aten.convolution.default:
            return convolve(*args)
        if packet is aten._grouped_mm:
            return multiply_groups(args[0], args[1], _named(op, args, kwargs).get("offs"))
        if _is_attention(op):
            return _attention(self.leaky, **_named(op, args, kwargs)), *[None] * 8
        if packet in (aten.as_strided, aten.as_strided_scatter):
            args[0] = conform(args[0], node.all_input_nodes[0].meta["val"], args[0].dtype)
        elif packet in (aten._softmax, aten._log_softmax):
            args[2] = False  # half_to_float
        elif packet is aten.native_group_norm and self.share != 1:
            args[3] = len(args[0])  # it states the number of rows
        elif "batch_norm" in packet.__name__ and self.share != 1:
            if any(isinstance(x, Tensor) and x.dim() == 1 and len(x) != args[0].shape[1] for x in args):
                raise ValueError(
                    "The slices are a batch norm's channels, and it would take the first weights for them."
                )
        elif packet is aten.nan_to_num or packet.__name__ in ("rms_norm", "_fused_rms_norm"):
            return op(**_with_limits(_named(op, args, kwargs), node.all_input_nodes[0].meta["val"].dtype))
        result = op(*args, **kwargs)
        if self.leaky and packet in _MASKING and result.is_floating_point():
            for operand in args:
                if isinstance(operand, Tensor) and operand.is_floating_point():
                    result = result.masked_fill(operand.isnan(), math.nan)
        return result

    def _reshaped(self, value: Tensor, node: fx.Node) -> list[int]:
        traced, shape = node.all_input_nodes[0].meta["val"].shape, node.meta["val"].shape
        if self.share == 1 or value.shape == traced:
            return list(self.fetch_args_kwargs_from_env(node)[0][1])
        cut = next(dim for dim, size in enumerate(traced) if value.shape[dim] != size)
        outer = math.prod(traced[:cut])
        rows = next(dim for dim in range(len(shape)) if math.prod(shape[: dim + 1]) > outer)
        return [int(size * self.share) if dim == rows else size for dim, size in enumerate(shape)]


def conform(value: Any, traced: Any, dtype: torch.dtype | None = None) -> Any:
    """`value` in the dtype and strides that it was traced with, which a hand-written kernel may rely on."""
    if not isinstance(value, Tensor) or not isinstance(traced, Tensor) or value.layout != torch.strided:
        return value
    dtype = dtype or traced.dtype
    layout = traced.shape, traced.stride(), traced.storage_offset()
    if not all(isinstance(n, int) for n in (*layout[0], *layout[1], layout[2])) or value.shape != traced.shape:
        return value.to(dtype)
    if (value.shape, value.stride(), value.storage_offset()) == layout and value.dtype == dtype:
        return value
    memory = value.new_empty(layout[2] + tensors.span(traced), dtype=dtype)
    return tensors.fill(memory.as_strided(*layout).detach(), value)


@contextlib.contextmanager
def _float64_by_default() -> Iterator[None]:
    """Factories without a dtype, and arithmetic on integers, give the default type."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(default)


def _has_wide_form(node: fx.Node) -> bool:
    op: Any = node.target
    if op in RECURRENT_OPS:
        return True
    if not isinstance(op, OpOverload) or op.namespace not in ("aten", "prims") or op is aten.view.dtype:
        return False
    if _is_attention(op):
        only_output = all(user.args[1] == 0 or not user.users for user in node.users)
        return only_output and not _named(op, node.args, node.kwargs).get("dropout_p")
    return torch.Tag.nondeterministic_seeded not in op.tags


def _is_attention(op: Any) -> bool:
    return op.overloadpacket.__name__.startswith("_scaled_dot_product")


def _named(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((formal.name for formal in schema_of(op).arguments), args, strict=False)) | kwargs


def _with_limits(given: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """Spells out the defaults that depend on the dtype."""
    if "normalized_shape" in given:
        defaults = {"eps": torch.finfo(torch.promote_types(dtype, torch.float32)).eps, "weight": None}
    else:
        defaults = {"posinf": torch.finfo(dtype).max, "neginf": torch.finfo(dtype).min} if dtype in WIDER else {}
    return given | {name: value for name, value in defaults.items() if given.get(name) is None}


def _expanded(value: Tensor, node: fx.Node, share: Fraction) -> list[int]:
    traced, shape = node.all_input_nodes[0].meta["val"].shape, list(node.meta["val"].shape)
    if value.shape == traced and shape and (len(traced) < len(shape) or traced[0] == 1):
        shape[0] = max(1, int(shape[0] * share))  # a weight or a mask, repeated for each row
    for dim in range(-value.dim(), 0):
        if value.shape[dim] != traced[dim]:
            shape[dim] = value.shape[dim]
    return shape


def _attention(
    leaky: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool = False,
    scale: float | None = None,
    **others: Any,
) -> Tensor:
    """The math form, a few heads at a time. A row that sees no key gives zeros, as in PyTorch."""
    bias = others.get("attn_bias", others.get("attn_mask"))
    batch, heads, length, width = query.shape
    keys = key.shape[-2]
    key, value = (x.repeat_interleave(heads // x.shape[1], 1) if x.shape[1] != heads else x for x in (key, value))
    key, value = key.expand(batch, -1, -1, -1), value.expand(batch, -1, -1, -1)
    future = torch.ones(length, keys, dtype=torch.bool, device=query.device).triu(1) if is_causal else None
    result = query.new_empty(batch, heads, length, value.shape[-1])
    step = max(1, _SCORES_AT_ONCE // max(1, length * keys))
    for first in range(0, batch, max(1, step // heads)):
        for head in range(0, heads, step):
            part = slice(first, first + max(1, step // heads)), slice(head, head + step)
            scores = (query[part] * (width**-0.5 if scale is None else scale)) @ key[part].mT
            if bias is not None:
                scores += bias.expand(batch, heads, length, keys)[part]
            if future is not None:
                scores.masked_fill_(future & ~scores.isnan() if leaky else future, -math.inf)
            blind = scores.amax(-1, keepdim=True) == -math.inf
            result[part] = scores.softmax(-1).masked_fill_(blind, 0) @ value[part]
    return result
