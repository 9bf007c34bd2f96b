import math
import random

import pytest
import torch
import torch.nn.functional as F
from proposals import H100, scattered

from kopt.graph.convert import tensor_type
from kopt.graph.cross_compile import cross_compile
from kopt.graph.ir import Graph, Tensor
from kopt.graph.rebuild import to_module
from kopt.graph.replacement import LoadedReplacement
from kopt.graph.trace import trace_function
from kopt.rules import chains, emitter
from kopt.rules.draft import Draft, Function
from kopt.rules.matching import RuleGraph
from kopt.rules.render import render

APPLY = [
    "m, n = tl.arange(0, BM)[:, None], tl.arange(0, BN)[None, :]",
    "inside = (m < rows) & (n < columns)",
    "value = tl.load(x + m * columns + n, inside, 0).to(tl.float32)",
]
EDGES = [0.0, -0.0, 1e-20, -1e-6, 0.3, -0.7, 1.0, 2.5, -3.0, 3.0, 19.0, 25.0, -30.0, 80.0, -200.0, math.inf, math.nan]


class Emitted:
    """The chain that follows the first argument, run on one block."""

    def __init__(self, fn, tensors, weights=0, axes=None):
        graph = trace_function(fn, tensors, weights)
        self.chain = chains.after(RuleGraph(graph, H100), [0])
        assert self.chain[-1] == graph.base(graph.outputs[0])
        region = RuleGraph(graph, H100).region(self.chain)
        site = region.site
        x, result = site.inputs.index(0), region.outputs[0]
        rows, columns = axes or tensors[0].shape
        self.hook = hook = emitter.emit(region, "epilogue", [x], result, (rows, columns))
        self.body = "\n".join(hook.functions[0].body)
        blocks = [1 << (size - 1).bit_length() for size in (rows, columns)]
        run = [
            f"y = {region.variable(x)}.new_empty({region.tensor(result).shape})",
            f"apply[(1,)]({region.variable(x)}, y, *{hook.arguments}, {rows}, {columns}, *{blocks})",
            "return y",
        ]
        parameters = ["x, y", *hook.operands, "rows, columns, BM: tl.constexpr, BN: tl.constexpr"]
        result = f"epilogue({', '.join(['value', *hook.operands])}, m, n, rows, columns)"
        kernel = Function("apply", parameters, [*APPLY, f"tl.store(y + m * columns + n, {result}, inside)"])
        self.replacement = LoadedReplacement(render(Draft(region, "A test", hooks=[hook], functions=[kernel], run=run)))
        values = to_module(Graph(graph.nodes, site.inputs))(*tensors)
        count = sum(node.kind == "data" for node in region.nodes)
        self.data, self.weights = values[:count], values[count:]

    @property
    def prepared_bytes(self):
        return self.replacement.traced_prepare(tuple(map(tensor_type, self.weights))).nbytes

    def run(self):
        return self.replacement.run(self.data, self.replacement.prepare(self.weights))[0]


def exact(fn, tensors):
    return fn(*(x.double() if x.is_floating_point() else x for x in tensors))


UNARY = {
    **{
        name: getattr(F, name)
        for name in ["relu", "relu6", "leaky_relu", "hardtanh", "hardsigmoid", "hardswish", "silu", "gelu"]
    },
    **{name: getattr(F, name) for name in ["mish", "elu", "selu", "softplus", "softsign", "tanhshrink"]},
    **{
        name: getattr(torch, name)
        for name in ["abs", "neg", "sigmoid", "erf", "floor", "ceil", "exp", "exp2", "expm1", "log", "log2"]
    },
    **{name: getattr(torch, name) for name in ["log1p", "tanh", "sin", "cos", "rsqrt", "sqrt", "reciprocal", "square"]},
    "tanh gelu": lambda x: F.gelu(x, approximate="tanh"),
    "settings": lambda x: F.softplus(F.celu(F.leaky_relu(x, 0.2), 0.5), 2, 5) + F.hardtanh(x, -2, 0.5),
    "threshold": lambda x: F.threshold(x, 0.5, -7),
    "clamps": lambda x: x.clamp(min=-1) + x.clamp(max=2) + x.clamp(-3, 3) + x.clamp_min(0) + x.clamp_max(1),
    "powers": lambda x: x**3 - 2 * x.abs() ** 1.5 + (1 - x) ** -2,
    "alpha": lambda x: torch.sub(torch.add(x, x * x, alpha=-2), x, alpha=3) / 7,
    "tests": lambda x: torch.where((x > 0) & ~(x >= 3) | (x == -3), x, x * 2).masked_fill(x < -20, -math.inf),
    "signed zero": lambda x: (-x).reciprocal(),
    "lowest": lambda x: x.masked_fill(x < 0, torch.finfo(torch.float32).min),
}


@pytest.mark.parametrize("name", UNARY)
def test_a_formula_matches_float64_with_its_nans_and_infinities(name):
    x = torch.tensor([EDGES, [-edge for edge in EDGES]])
    found, wanted = Emitted(UNARY[name], [x]).run(), exact(UNARY[name], [x]).float()
    tail = 1e-6 if name in ("gelu", "tanh gelu", "tanhshrink") else 1e-37  # as in torch, these cancel
    torch.testing.assert_close(found, wanted, rtol=1e-5, atol=tail, equal_nan=True)


@pytest.mark.filterwarnings("error::UserWarning")
def test_every_formula_compiles_for_a_gpu_with_no_warning(monkeypatch):
    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    x, found = torch.randn(4, 8), []
    for start in range(0, len(UNARY), 10):
        some = list(UNARY.values())[start : start + 10]
        made = Emitted(lambda x, some=some: sum(fn(x) for fn in some), [x])
        found += cross_compile(made.replacement, made.data, made.weights)
    mask = torch.ones(4, 8, dtype=torch.bool)
    made = Emitted(lambda x, a, b: torch.where(a & ~b, x, x * 2).masked_fill(a, 0), [x, mask, mask[0].clone()])
    found += cross_compile(made.replacement, made.data, made.weights)
    assert all("f64" not in kernel.asm["ttir"] for kernel in found)


@pytest.mark.parametrize("seed", range(12))
def test_side_operands_are_read_through_any_reshape_broadcast_and_strides(seed):
    rng = random.Random(seed)
    shape = rng.choice([(2, 3, 10), (3, 2, 5, 2), (4, 15), (60,), (5, 4, 3), (6, 1, 10)])
    sides = [scattered(rng, *(rng.choice([1, size]) for size in shape[rng.randrange(2) :])) for _ in range(3)]
    tensors = [torch.randn(6, 10), sides[0], sides[1] > 0, sides[2]]

    def fn(x, residual, mask, weight):
        return (x.view(shape) * weight.exp() + residual).masked_fill(mask, 0.5)

    made = Emitted(fn, tensors, weights=1)
    torch.testing.assert_close(made.run().double(), exact(fn, tensors), rtol=1e-6, atol=1e-6)
    assert "exp" not in made.body


@pytest.mark.parametrize("affine", [True, False])
def test_a_batch_norm_needs_no_work_in_prepare(affine):
    tensors = [torch.randn(2, 5, 3, 2), torch.randn(10)[::2], torch.rand(5), *torch.randn(2 * affine, 5)]

    def fn(x, *parameters):
        return F.batch_norm(x, *parameters).relu()

    norm = torch.ops.aten._native_batch_norm_legit_no_training
    made = Emitted(
        lambda x, m, v, w=None, b=None: norm(x, w, b, m, v, 0.1, 1e-5)[0].relu(), tensors, len(tensors) - 1, (10, 6)
    )
    torch.testing.assert_close(made.run().double(), exact(fn, tensors), rtol=1e-5, atol=1e-6)
    assert made.prepared_bytes == 0


def test_arithmetic_on_vectors_of_weights_needs_no_work_in_prepare():
    def fn(x, gain, variance, rows):
        scale = gain.view(1, -1) * (variance.view(1, -1) + 1e-5).rsqrt()
        return (x * scale + (1 - scale)) * rows.float()

    tensors = [torch.randn(5, 5), torch.randn(5), torch.rand(5), torch.randn(5, 1).half()]
    made = Emitted(fn, tensors, 3)
    torch.testing.assert_close(made.run().double(), exact(fn, tensors), rtol=1e-5, atol=1e-6)
    assert "rsqrt" in made.body and len(made.hook.prepared) == 3 and made.prepared_bytes == 0


def test_a_number_held_in_a_cpu_tensor_joins_a_chain_on_another_device():
    x, limit = torch.randn(3, 5, generator=torch.Generator().manual_seed(0)), torch.tensor(0.5)
    emitted = Emitted(lambda x, limit: torch.minimum(x, limit) * 2, [x.to("meta"), limit])
    assert emitted.hook.run[-1] == "epilogue_0 = x0.new_ones((), dtype=torch.float32) * x1"
    assert emitted.replacement.run([x, limit], [])[0].equal(x.clamp(max=0.5) * 2)


def chain_of(fn, *tensors, values=(0,)):
    graph = trace_function(fn, tensors or [torch.randn(4, 4)])
    return [graph.nodes[i].name for i in chains.after(RuleGraph(graph, H100), values)]


def test_a_chain_ends_where_a_value_is_needed_elsewhere():
    def shared(x):
        y = x.relu()
        return (y + 1).tanh(), y.sum()

    assert chain_of(shared) == ["relu"]
    assert chain_of(lambda x: x - x.mean()) == []
    assert chain_of(lambda x: (x * x.sigmoid()).view(16).cumsum(0)) == ["sigmoid", "mul"]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.double(),
        lambda x: x * 1e-42,
        lambda x: x > 0,
        lambda x: x.view(torch.int32) + 1,
        lambda x: x.T.relu(),
        lambda x: x[None] + torch.ones(3, 1, 1),
        lambda x: x.div(2, rounding_mode="floor"),
    ],
)
def test_what_float32_blocks_cannot_hold_is_declined(fn):
    assert chain_of(fn) == []


def test_a_chain_joins_two_values_and_runs_upstream_too():
    a, b = torch.randn(2, 4, 4)
    assert chain_of(lambda a, b: F.silu(a) * b, a.clone(), b.clone(), values=(0, 1)) == ["silu", "mul"]
    graph = trace_function(lambda a, b: (a.sum(0) * b).relu().cumsum(0), [a.clone(), b.clone()])
    user = graph.outputs[0]
    assert [graph.nodes[i].name for i in chains.before(RuleGraph(graph, H100), user - 1, user)] == ["mul", "relu"]


def test_a_dense_operand_needs_no_division_and_large_offsets_are_64_bit():
    residual = Tensor((8, 16, 32), (512, 32, 1), "float32", "cuda")
    assert emitter.offset(residual, (8, 16, 32), (128, 32)) == (
        "tl.cast(i0, tl.int64) * 32 + tl.cast(i1, tl.int64)",
        [0, 1],
    )


def test_exact_gelu_is_as_accurate_as_torchs_at_any_magnitude():
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.logspace(-30, 38, 69), -torch.logspace(-30, 38, 69)])[None]
    error = (Emitted(F.gelu, [x]).run() - exact(F.gelu, [x])).abs()
    assert (error <= 2**-22 * x.abs()).all()
