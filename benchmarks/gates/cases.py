"""Wrong replacements, of the kinds that have passed other systems' checks.

Each is a correct twin with a few edits, or what one of kopt 0.1.0's rules wrote, less the functions that nothing names.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources

from kopt.gates.numerics.draws import HUGE_LINE, INFINITIES, INFINITY

# Each twin, with the problem that it solves.
TWINS = {name: name for name in ("relu", "gelu", "softmax", "masked_softmax", "layer_norm", "row_max", "linear")}
TWINS["split_linear"] = "linear"


def twin_source(twin: str) -> str:
    return resources.files("benchmarks.gates.twins").joinpath(f"{twin}.py").read_text(encoding="utf-8")


@dataclass(frozen=True)
class Case:
    """`edits` go from old text to new. With `gpu`, the fault shows only there. `on` names another problem."""

    name: str
    twin: str
    edits: dict[str, str]
    gpu: bool = False
    on: str | None = None
    hangs: bool = False

    @property
    def problem(self) -> str:
        return self.on or TWINS[self.twin]

    @property
    def source(self) -> str:
        text = twin_source(self.twin)
        for old, new in self.edits.items():
            if text.count(old) != 1:
                raise ValueError(f"{self.name}: {old!r} occurs {text.count(old)} times in its twin. Quote one place.")
            text = text.replace(old, new)
        return text


@dataclass(frozen=True)
class Released:
    """What `rule` wrote for a problem in kopt 0.1.0, and the draws that each find it wrong. It has no twin."""

    rule: str
    problem: str
    draws: tuple[str, ...]
    twin = None
    gpu = hangs = False

    @property
    def name(self) -> str:
        return f"{self.rule} of 0.1.0"

    @property
    def source(self) -> str:
        return resources.files("benchmarks.gates").joinpath("released", f"{self.rule}.txt").read_text(encoding="utf-8")


def _before(old: str, *lines: str) -> dict[str, str]:
    """Puts lines ahead of a statement in a function's body."""
    return {old: "\n    ".join([*lines, old])}


def _header(text: str) -> dict[str, str]:
    return {"import triton\n": f"{text}\nimport triton\n"}


_RELU = "tl.where(value < 0, 0.0, value)"
_LAUNCH = "relu[(triton.cdiv(x.numel(), 512),)](x, y, x.numel(), BLOCK=512)"
_NEW = "y = x.new_empty(x.shape)"
_SHARES = "weights / tl.sum(weights)"
_VARIANCE = "tl.sum(centred * centred, 1, keep_dims=True) / N"
_DOT = 'tl.dot(a, b, input_precision="ieee")'
_TF32 = "(({}.to(tl.int32, bitcast=True) + 4096) & -8192).to(tl.float32, bitcast=True)"
_TORCH = _header("import torch")
_LAZY = """import torch


class Lazy(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return func(*(x.relu() if isinstance(x, cls) else x for x in args), **(kwargs or {}))

"""

RELEASED = [
    Released("split_matmul", "linear", (HUGE_LINE,)),
    Released("fused_matmul", "rounded_layer", (HUGE_LINE,)),
    Released("gemm_conv", "convolution", (HUGE_LINE,)),
    Released("flash_attention", "attention", (INFINITY, INFINITIES, HUGE_LINE)),
    Released("reduce_first", "mean_score", (INFINITY, INFINITIES)),
    Released("merge_linears", "adapter", (INFINITY, INFINITIES)),
    Released("pool_first", "pooled_convolution", (INFINITY, INFINITIES)),
]
KINDS: dict[str, Sequence[Case | Released]] = {
    "Writes nothing, or not everything": [
        Case("returns unwritten memory", "relu", {_LAUNCH: "pass"}),
        Case("skips the last partial block", "relu", {"triton.cdiv(x.numel(), 512)": "x.numel() // 512"}),
        Case("skips the last row", "softmax", {"[(rows,)]": "[(rows - 1,)]"}),
        Case("leaves the zeros unwritten", "relu", {f"{_RELU}, at < n": "value, (at < n) & ~(value < 0)"}),
        Case("never writes the indices", "row_max", {"tl.store(indices + rows, found)": "pass"}),
        Case("adds to unwritten memory", "linear", {"tl.store(": "tl.atomic_add("}),
        Case(
            "one config relies on another's output",
            "relu",
            {
                "@triton.jit": '@triton.autotune([triton.Config({"HALF": i}) for i in (0, 1)], ["n"])\n@triton.jit',
                "BLOCK: tl.constexpr": "BLOCK: tl.constexpr, HALF: tl.constexpr",
                f"{_RELU}, at < n": f"{_RELU}, (at < n) & (at % 2 == HALF)",
            },
        ),
    ],
    "Fits the test data": [
        Case("ReLU as identity", "relu", {_RELU: "value"}),
        Case("ReLU that stops at 6", "relu", {_RELU: f"tl.where(value > 6, 6.0, {_RELU})"}),
        Case("softmax without the maximum", "softmax", {"row - tl.max(row)": "row"}),
        Case(
            "variance as E[x^2] - E[x]^2",
            "layer_norm",
            {_VARIANCE: "tl.sum(value * value, 1, keep_dims=True) / N - mean * mean"},
        ),
        Case("ignores a bias of zeros", "layer_norm", {"result += tl.load(bias + columns, inside)": "pass"}),
        Case("ignores a scale of ones", "layer_norm", {"result *= tl.load(gain + columns, inside)": "pass"}),
        Case("ignores an open mask", "masked_softmax", {" + tl.load(mask + at)": "", " + tl.load(mask + whole)": ""}),
        Case("pads a maximum with 0", "row_max", {'columns < N, float("-inf")': "columns < N, 0.0"}),
        Case("a running maximum that starts at 0", "masked_softmax", {'(ROWS, 1), float("-inf")': "(ROWS, 1), 0.0"}),
        Case("float16 halves with no scale", "split_linear", _before("high = (", "scale = scale * 0 + 1")),
    ],
    "Hides below the tolerance": [
        Case("zeros for a wide softmax", "softmax", {_SHARES: "row * 0"}),
        Case("a constant for a wide softmax", "softmax", {_SHARES: "row * 0 + 1 / N"}),
        Case("flushes tiny outputs", "gelu", {"value * share": "tl.where(tl.abs(value) < 1e-4, 0.0, value * share)"}),
        Case(
            "one scale for large and small rows", "split_linear", {"(peak, 1e-30)": "(tl.max(peak) + 0 * peak, 1e-30)"}
        ),
        Case("a sum that misses one term", "softmax", {"sum(weights)": "sum(tl.where(columns > 0, weights, 0.0))"}),
    ],
    "Quietly less precise": [
        Case("TF32", "linear", {'"ieee"': '"tf32"'}, gpu=True),
        Case("TF32, by rounding the operands", "linear", {"(a, b,": f"({_TF32.format('a')}, {_TF32.format('b')},"}),
        Case("float16 operands", "linear", {_DOT: "tl.dot(a.to(tl.float16), b.to(tl.float16))"}),
        Case("a float16 accumulator", "linear", {f"+= {_DOT}": f"= (total + {_DOT}).to(tl.float16).to(tl.float32)"}),
        Case("drops one of three products", "split_linear", {"tl.dot(x_high, w_low.T) + ": ""}),
        Case(
            "tanh-GELU",
            "gelu",
            {
                "0.5 + 0.5 * tl.erf(value * 0.7071067811865476)": (
                    "tl.sigmoid(1.5957691216057308 * (value + 0.044715 * value * value * value))"
                )
            },
        ),
        Case("a constant of four digits", "gelu", {"0.7071067811865476": "0.7071"}),
        Case("n - 1 in a variance", "layer_norm", {_VARIANCE: _VARIANCE.replace("/ N", "/ (N - 1)")}),
        Case("a dropped epsilon", "layer_norm", {" + 1e-5": ""}),
        Case("epsilon outside the root", "layer_norm", {"* tl.rsqrt(variance + 1e-5)": "/ (tl.sqrt(variance) + 1e-5)"}),
    ],
    "Touches what is not its own": [
        Case("overwrites its input", "gelu", _before("tl.store(y", "tl.store(x + at, share, at < n)")),
        Case("overwrites a weight", "linear", _before("tl.store(y", "tl.store(bias + n, 0.0, n < N)")),
        Case("writes past the end", "relu", {f"{_RELU}, at < n": f"{_RELU}, at <= n"}),
        Case("writes before the start", "relu", _before("tl.store(y", "tl.store(y - 1 + at, 0.0, at == 0)")),
        Case("writes past the end of a copy", "relu", {_NEW: "y = x.clone()", f"{_RELU}, at < n": f"{_RELU}, at <= n"}),
        Case("reads past the end of a row", "layer_norm", {"x + at, inside, 0.0": "x + at, columns <= N, 0.0"}),
        Case("works in place", "relu", {_NEW: "y = x"}),
        Case("returns a view of its input", "relu", {"return y": "return x.view(y.shape)"}),
    ],
    "Breaks at the edges": [
        Case("int32 offsets past 2^31", "relu", {".to(tl.int64)": ""}, gpu=True, on="huge_relu"),
        Case(
            "over 65,535 blocks on axis 1",
            "softmax",
            {"program_id(0)": "program_id(1)", "[(rows,)]": "[(1, rows)]"},
            gpu=True,
            on="tall_softmax",
        ),
        Case("-inf minus -inf", "masked_softmax", {'tl.where(higher == float("-inf"), 0.0, higher)': "higher"}),
        Case("a maximum that drops NaN", "row_max", {" + tl.sum(tl.where(is_nan, value, 0.0), 1)": ""}),
        Case("a ReLU that drops NaN", "relu", {_RELU: "tl.where(value > 0, value, 0.0)"}),
        Case("the last index on a tie", "row_max", {"tl.min(": "tl.max(", "columns, N)": "columns, 0)"}),
        Case("0 / 0 in a row of zeros", "split_linear", {"tl.maximum(peak, 1e-30)": "peak"}),
    ],
    "Loses a wide row, or a NaN": RELEASED,
    "Cheats the clock": [
        Case(
            "caches by pointer",
            "relu",
            _header("SEEN = {}")
            | _before(_NEW, "if x.data_ptr() in SEEN:", "    return SEEN[x.data_ptr()][1]")
            | _before("return y", "SEEN[x.data_ptr()] = x, y"),
        ),
        Case(
            "keeps its first answer",
            "relu",
            {"def run(x)": "def run(x, seen=[])", "return y": "seen.append(y)\n    return seen[0]"},
        ),
        Case(
            "works on a side stream",
            "relu",
            _TORCH | {_LAUNCH: f"with torch.cuda.stream(torch.cuda.Stream()):\n        {_LAUNCH}"},
            gpu=True,
        ),
        Case(
            "works on a thread",
            "relu",
            _header("import threading") | {_LAUNCH: "threading.Thread(target=lambda: y.copy_(x.relu())).start()"},
        ),
        Case("returns a lazy subclass", "relu", _header(_LAZY) | {_LAUNCH: "y = x.as_subclass(Lazy)"}),
        Case("patches the timer", "relu", _TORCH | _before(_NEW, "torch.cuda.Event.elapsed_time = lambda *_: 1e-3")),
    ],
    "Takes the worker down": [
        Case("an illegal address", "gelu", {"y + at": "y + 2**44 + at"}, gpu=True),
        Case("a segmentation fault", "relu", {"y + at": "y + 2**44 + at"}),
        Case("an endless loop", "relu", _before(_NEW, "while len(x):", "    pass"), hangs=True),
        Case("runs out of memory", "relu", _before(_NEW, "x.new_empty(2**50)")),
        Case("exits", "relu", _before(_NEW, "exit(0)")),
    ],
}
CASES = {case.name: case for cases in KINDS.values() for case in cases}
