"""Symbolic sizes, which only a range needs."""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch._dynamo
import torch.compiler.config
from torch import fx
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from kopt._torch.serving.tracing import autocast_off

_MOST_PARTS = 1000


class _PlainArithmetic(PythonReferenceAnalysis):
    """torch's own leaves these to sympy, whose numbers no op takes."""

    @staticmethod
    def int_truediv(a: Any, b: Any) -> Any:
        return a / b

    @staticmethod
    def trunc_to_int(x: Any, dtype: torch.dtype) -> Any:
        return math.trunc(x)

    @staticmethod
    def trunc(x: Any) -> Any:
        return torch.sym_float(math.trunc(x))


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
    bounds = {symbol: ranges[str(name)][1:] for symbol, name in names.items()}
    assumed = (expr for expr in dict.fromkeys(x.expr for x in known.guards) if not always_holds(expr, bounds))
    return module, [str(expr.xreplace(names)) for expr in assumed]


def always_holds(condition: Any, bounds: Mapping[Any, tuple[int, int]]) -> bool:
    """Whether it can be proved for all values of the symbols, from the least to the most.

    torch records whatever it cannot prove over the whole bounds at once, such as `length < batch * length`. Here they
    are halved until each part is proved.
    """
    parts = [{symbol: bounds[symbol] for symbol in condition.free_symbols}]
    for _ in range(_MOST_PARTS):
        part = parts.pop()
        truth = bound_sympy(condition, {symbol: ValueRanges(*ends) for symbol, ends in part.items()})
        if not truth.lower:
            symbol, (least, most) = max(part.items(), key=lambda item: item[1][1] / item[1][0])
            if not truth.upper or least == most:
                return False
            middle = math.isqrt(least * most)
            parts += [part | {symbol: (least, middle)}, part | {symbol: (middle + 1, most)}]
        if not parts:
            return True
    return False


def symbol_of(size: Any) -> Any:
    """The symbol that a symbolic size is; None for a number or a formula."""
    return size.node.expr if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol else None


def evaluator(symbols: Mapping[Any, Any]) -> Callable[[Any], Any]:
    """Gives a symbolic number's value, which is symbolic if the symbols' are. An unknown symbol is a KeyError."""
    value = functools.cache(functools.partial(sympy_interp, _PlainArithmetic, dict(symbols)))
    return lambda x: value(x.node.expr) if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool) else x


def state_bound(size: torch.SymInt, most: int) -> None:
    torch._check(size <= most)


def state_size(size: torch.SymInt, same: Any, least: int, most: int) -> None:
    """Has Dynamo guard these. Sizes that are the same then share one symbol."""
    for holds in (size == same, size >= least, size <= most):
        torch._check(holds)


def free_strides(fake: torch.Tensor, meanings: Sequence[int | str]) -> list[tuple[Any, str]]:
    """Those that do not follow from its sizes, each with its meaning. Dynamo would take any value for them."""
    sizes = {None, *map(symbol_of, fake.shape)}
    found = zip(fake.stride(), meanings, fake.shape, strict=True)
    return [
        (step, str(x)) for step, x, size in found if symbol_of(step) not in sizes and (symbol_of(size) or size != 1)
    ]


def dynamic_numbers(paths: Sequence[str]) -> Any:
    """What Dynamo compiles inside the block leaves the whole numbers at these paths among the arguments open."""
    sources = [torch.compiler.config.dynamic_sources, *sorted(set(map(_source_pattern, paths)))]
    return torch.compiler.config.patch(dynamic_sources=",".join(sources))  # type: ignore[attr-defined]


def numbers_among(inputs: Sequence[Any], meanings: Mapping[str, str]) -> list[tuple[Any, str]]:
    """Those of a graph's inputs that are open whole numbers among the arguments, each with its path's meaning."""
    patterns = [(re.compile(_source_pattern(path)), meaning) for path, meaning in meanings.items()]
    found = []
    sizes: list[Any] = [x for x in inputs if isinstance(x, torch.SymInt)]
    for size in sizes:
        for source in size.node.shape_env.var_to_sources.get(size.node._expr, ())[:1]:
            found += [(size, meaning) for pattern, meaning in patterns if pattern.match(source.name)][:1]
    return found


def _source_pattern(path: str) -> str:
    """Matches Dynamo's name for a leaf, such as `L['kwargs']['cache'].layers[0].length`. A UserDict adds `.data`."""
    steps = r"\W+(?:data\W+)?".join(re.sub(r"\W", ".", part) for part in path.split("."))
    return rf"[^\[]*L\['(?:kw)?args'\]\W+{steps}\W*$"
