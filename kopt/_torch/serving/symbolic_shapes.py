"""Symbolic sizes, which only a range needs."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
import torch._dynamo
from torch import fx
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from kopt._torch.serving.tracing import autocast_off


def trace_open(
    fn: Callable[..., Any], ranges: Mapping[str, tuple[int, int, int]], make: Callable[..., Sequence[torch.Tensor]]
) -> tuple[fx.GraphModule, list[str]]:
    """The ops of `fn(*sizes, *make(*sizes))`, and what they assume of the sizes besides (example, least, most)."""
    known = ShapeEnv()
    mode, sizes, names = FakeTensorMode(allow_non_fake_inputs=True, shape_env=known), [], {}
    for name, (example, least, most) in ranges.items():
        symbol = known.create_symbol(example, ConstantSource(name), DimDynamic.DYNAMIC)
        known.constrain_symbol_range(symbol, least, most)
        sizes.append(known.create_symintnode(symbol, hint=example))
        names[symbol] = type(symbol)(name)
    with torch._guards.tracing(None), torch.inference_mode(False), torch.no_grad(), autocast_off(), mode:
        module = make_fx(lambda *args: fn(*args), tracing_mode="symbolic")(*sizes, *make(*sizes))
    return module, [str(guard.expr.xreplace(names)) for guard in known.guards]


def symbol_of(size: Any) -> Any:
    """The symbol that a symbolic size is; None for a number or a formula."""
    return size.node.expr if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol else None


def evaluator(symbols: Mapping[Any, Any]) -> Callable[[Any], Any]:
    """Gives a symbolic number's value, which is symbolic if the symbols' are. An unknown symbol is a KeyError."""
    value = functools.cache(functools.partial(sympy_interp, PythonReferenceAnalysis, dict(symbols)))
    return lambda x: value(x.node.expr) if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool) else x


def state_bound(size: torch.SymInt, most: int) -> None:
    torch._check(size <= most)


@contextlib.contextmanager
def dynamic_axes(tensor: torch.Tensor, axes: Sequence[int]) -> Iterator[None]:
    """What Dynamo compiles inside the block leaves these sizes open. The tensor keeps no mark."""
    with mock.patch.dict(vars(tensor), _dynamo_weak_dynamic_indices=set()):
        torch._dynamo.maybe_mark_dynamic(tensor, list(axes))
        yield
