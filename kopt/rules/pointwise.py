"""Pointwise ATen ops as Triton expressions. Every value is a float32 block, and a boolean is 0 or 1."""

import math
import struct
from collections.abc import Callable

from kopt.graph.ir import Arg, Const, Node, Ref
from kopt.graph.open_sizes import varies
from kopt.rules.matching import RuleGraph

FLOATS = ("float32", "float16", "bfloat16")
SOFTMAXES = {"aten._softmax.default": "softmax", "aten._log_softmax.default": "log_softmax"}
BATCH_NORM = "aten._native_batch_norm_legit_no_training.default"

_IN_ORDER = {"view", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "expand", "alias", "detach", "clone"}
_FLOAT32_RANGE = (2.0**-126, 3.4028235e38)
# log2 of the normal distribution's tail, by powers of |x|. It gives GELU to float32 erf's accuracy in half the work.
_LOG2_TAIL = (
    -1.0, -1.151106, -0.45919827, -0.05253362, 0.0071268743, -0.00019171054, -0.00016129101, 3.373724e-5, -2.334903e-6,
)  # fmt: skip


def _most(a: str, b: str) -> str:
    return f"tl.maximum({a}, {b}, tl.PropagateNan.ALL)"


def _least(a: str, b: str) -> str:
    return f"tl.minimum({a}, {b}, tl.PropagateNan.ALL)"


def _clamp(x: str, min: str | None = None, max: str | None = None) -> str:
    x = _most(x, min) if min else x
    return _least(x, max) if max else x


def _times(factor: str, x: str) -> str:
    return x if factor == "1.0" else f"{factor} * {x}"


def _gelu(x: str, approximate: str = "none") -> str:
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2 u)
        return f"{x} * tl.sigmoid({x} * (1.5957691216057308 + 0.07135481627260025 * {x} * {x}))"
    exponent = repr(_LOG2_TAIL[-1])
    for coefficient in _LOG2_TAIL[-2::-1]:
        exponent = f"({coefficient} + tl.abs({x}) * {exponent})"
    return f"{x} * tl.abs(tl.where({x} > 0, 1.0, 0.0) - tl.exp2({exponent}))"


def _mish(x: str) -> str:
    """tanh(log(1 + e)) is n / (n + 2), with n = e (e + 2). It is 1 in float32 long before x is 20."""
    e = f"tl.exp(tl.minimum({x}, 20.0))"
    return f"{x} * ({e} * ({e} + 2.0) / ({e} * ({e} + 2.0) + 2.0))"


def _elu(x: str, alpha: str = "1.0", scale: str = "1.0", input_scale: str = "1.0") -> str:
    return _times(scale, f"tl.where({x} > 0, {x}, {_times(alpha, f'libdevice.expm1({_times(input_scale, x)})')})")


def _softplus(x: str, beta: str = "1.0", threshold: str = "20.0") -> str:
    scaled = _times(beta, x)
    return f"tl.where({scaled} > {threshold}, {x}, libdevice.log1p(libdevice.exp({scaled})) / {beta})"


def _power(x: str, exponent: str) -> str:
    known = {"1.0": x, "2.0": f"{x} * {x}", "3.0": f"{x} * {x} * {x}", "0.5": f"tl.sqrt_rn({x})"}
    known |= {"-0.5": f"libdevice.rsqrt({x})", "-1.0": f"1.0 / {x}", "-2.0": f"1.0 / ({x} * {x})"}
    return known.get(exponent) or f"libdevice.pow({x}, {exponent})"


def _call(function: str) -> Callable[..., str]:
    return lambda x: f"{function}({x})"


def _test(form: str) -> Callable[..., str]:
    return lambda *operands: f"({form.format(*operands)}).to(tl.float32)"


# Parameters are named as in the op's schema. An op with an argument that its entry does not take is declined.
_VALUES: dict[str, Callable[..., str]] = {
    "add": lambda a, b, alpha="1.0": f"{a} + {_times(alpha, b)}",
    "sub": lambda a, b, alpha="1.0": f"{a} - {_times(alpha, b)}",
    "rsub": lambda a, b, alpha="1.0": f"{b} - {_times(alpha, a)}",
    "mul": lambda a, b: f"{a} * {b}",
    "div": lambda a, b: f"{a} / {b}",
    "addcmul": lambda a, b, c, value="1.0": f"{a} + {_times(value, b)} * {c}",
    "neg": lambda x: f"{x} * -1.0",  # Triton's minus would turn 0 into 0, whose reciprocal has the other sign
    "reciprocal": lambda x: f"1.0 / {x}",
    "pow": _power,
    "maximum": _most,
    "minimum": _least,
    "clamp": _clamp,
    "clamp_min": _most,
    "clamp_max": _least,
    "where": lambda condition, a, b: f"tl.where({condition} != 0, {a}, {b})",
    "masked_fill": lambda x, mask, value: f"tl.where({mask} != 0, {value}, {x})",
    "relu": lambda x: _most(x, "0.0"),
    "leaky_relu": lambda x, negative_slope="0.01": f"tl.where({x} > 0, {x}, {x} * {negative_slope})",
    "_prelu_kernel": lambda x, slope: f"tl.where({x} > 0, {x}, {x} * {slope})",
    "threshold": lambda x, threshold, value: f"tl.where({x} <= {threshold}, {value}, {x})",
    "hardtanh": lambda x, min_val="-1.0", max_val="1.0": _clamp(x, min_val, max_val),
    "hardsigmoid": lambda x: f"{_clamp(f'{x} + 3.0', '0.0', '6.0')} * (1.0 / 6.0)",
    "hardswish": lambda x: f"{x} * {_clamp(f'{x} + 3.0', '0.0', '6.0')} * (1.0 / 6.0)",
    "silu": lambda x: f"{x} * tl.sigmoid({x})",
    "gelu": _gelu,
    "mish": _mish,
    "elu": _elu,
    "celu": lambda x, alpha="1.0": _elu(x, alpha, input_scale=f"(1.0 / {alpha})"),
    "softplus": _softplus,
    "sqrt": _call("tl.sqrt_rn"),
    "_to_copy": lambda x, dtype=None, layout=None, device=None, memory_format=None: x,
    **{name: _call(f"tl.{name}") for name in ("abs", "sigmoid", "erf", "floor", "ceil")},
    **{
        name: _call(f"libdevice.{name}")
        for name in ("exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "sin", "cos", "rsqrt")
    },
}
_SIGNS = {"gt": ">", "ge": ">=", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_TESTS: dict[str, Callable[..., str]] = {
    **{name: _test(f"{{}} {sign} {{}}") for name, sign in _SIGNS.items()},
    **{f"{family}_not": _test("{} == 0") for family in ("logical", "bitwise")},
    **{f"{family}_and": _test("({} != 0) & ({} != 0)") for family in ("logical", "bitwise")},
    **{f"{family}_or": _test("({} != 0) | ({} != 0)") for family in ("logical", "bitwise")},
}


def keeps_order(graph: RuleGraph, number: int) -> bool:
    """Whether the node holds its operand's values, in the same row-major order."""
    node = graph.nodes[number]
    if node.name not in _IN_ORDER or node.kind == "fixed" or node.tensor is None:
        return False
    operand = graph.tensor(next(node.reads()))
    return (operand.numel, operand.dtype) == (node.tensor.numel, node.tensor.dtype)


def is_cast(graph: RuleGraph, number: int) -> bool:
    """Whether the node only changes one float type to another."""
    node = graph.nodes[number]
    if node.op != "aten._to_copy.default" or node.tensor is None:
        return False
    old, new = graph.tensor(next(node.reads())), graph.tensor(number)
    return old.dtype in FLOATS and new.dtype in FLOATS and old.device == new.device


def only_moves(graph: RuleGraph, number: int) -> bool:
    """Whether the node is a reshape, a copy or a cast."""
    return keeps_order(graph, number) or is_cast(graph, number)


def expression(graph: RuleGraph, number: int, name_of: Callable[[int], str] = "v{}".format) -> str | None:
    """The node's expression over the names of what it reads, or None if it has none."""
    node = graph.nodes[number]
    if keeps_order(graph, number):
        return name_of(next(node.reads()))
    write = _writer(graph, node)
    if write is None:
        return None

    def atom(arg: Arg) -> str | None:
        if isinstance(arg, Ref):
            return name_of(arg.node)
        if isinstance(arg, Const):
            return f'float("{arg.value}")' if arg.kind == "float" else arg.value
        return arg if arg is None or isinstance(arg, str) else _number(arg)

    try:
        return write(*map(atom, node.args), **{key: atom(value) for key, value in node.kwargs.items()})
    except (TypeError, OverflowError):
        return None


def _writer(graph: RuleGraph, node: Node) -> Callable[..., str] | None:
    operands = [graph.nodes[i].tensor for i in node.reads()]
    if node.kind == "fixed" or node.tensor is None or not operands:
        return None
    if any(x is None or x.dtype.startswith("complex") for x in operands):
        return None
    # ATen lets a CPU tensor with no dimensions stand for a number.
    devices = {x.device for x in operands if x and (x.shape or x.device != "cpu")} or {"cpu"}
    if devices != {node.tensor.device}:
        return None
    if node.tensor.dtype == "bool":  # float32 cannot tell wider values apart
        return _TESTS.get(node.name) if all(x and x.dtype in (*FLOATS, "bool") for x in operands) else None
    return _VALUES.get(node.name) if node.tensor.dtype in FLOATS else None


def _number(value: Arg) -> str:
    """Triton would make a float64 of a literal outside float32's normal range."""
    if not isinstance(value, int | float) or varies(value):
        raise TypeError(value)
    if value and not _FLOAT32_RANGE[0] <= abs(value) <= _FLOAT32_RANGE[1]:
        raise OverflowError(value)
    near_limit = abs(value) > 1e38 and math.isfinite(value)
    return repr(struct.unpack("f", struct.pack("f", value))[0] if near_limit else float(value))
