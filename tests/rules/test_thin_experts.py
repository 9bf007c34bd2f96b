"""The rule for a mixture of experts on a few tokens."""

import dataclasses
import importlib
import math
import random
from unittest import mock

import msgspec
import proposals
import pytest
import torch
from mixtures import GATES, ROUTERS, SPELLINGS, Mixture
from proposals import H100, Case, assert_gated, environment, range_proposals
from torch.export import Dim

from kopt import Spec
from kopt.capture.model import CapturedModel
from kopt.capture.schema import Settings
from kopt.gates.harness.region_runs import RegionRuns
from kopt.gates.region import RegionGate
from kopt.gates.static import gate_open_sizes, split_inputs
from kopt.graph.convert import allocate, from_module
from kopt.graph.cross_compile import cross_compile
from kopt.graph.ir import Graph
from kopt.graph.kernels import launch_now
from kopt.graph.rebuild import to_module
from kopt.graph.regions import extract
from kopt.graph.replacement import LoadedReplacement
from kopt.graph.trace import trace, trace_function, weight_positions
from kopt.rules import propose

RULE, WEIGHTS, CHOICE = "thin_experts", 4, "with their choice"
CPU = environment("x86_64")


def _traced_in_bfloat16(fn, tensors, weights):
    """torch traces `_grouped_mm` in no other dtype, and the interpreter computes that one wrongly."""
    graph = trace_function(fn, [x.bfloat16() for x in tensors], weights)
    dtype = str(tensors[0].dtype).removeprefix("torch.")
    return msgspec.json.decode(msgspec.json.encode(graph).replace(b"bfloat16", dtype.encode()), type=Graph)


@pytest.fixture
def any_dtype(monkeypatch):
    monkeypatch.setattr(proposals, "trace_function", _traced_in_bfloat16)


@pytest.fixture
def cuda_ties():
    """On a CPU too, `topk` gives a tie to the lowest index."""

    def topk(x, k, dim=-1, largest=True, sorted=True):
        return tuple(y.narrow(dim, 0, k).contiguous() for y in x.sort(dim=dim, descending=largest, stable=True))

    with torch.library._scoped_library("aten", "IMPL") as library, mock.patch("warnings.showwarning"):
        library.impl("topk", topk, "CPU")
        yield


def _found(fn, tensors, where=H100):
    graph = trace_function(fn, tensors, WEIGHTS)
    return graph, propose(graph, where, only=[RULE])


def _error(case, config=None):
    replacement = case.replacement(config)
    (found,) = replacement.run(case.data, replacement.prepare(case.weights))
    (exact,) = RegionRuns(case.region, None).exact([*case.data, *case.weights])
    assert (found.shape, found.dtype) == (exact.shape, case.tensors[1].dtype)
    return (found - exact).abs().max() / exact.abs().max()


@pytest.mark.parametrize("seed", range(18))
def test_it_is_as_float64(seed, any_dtype):
    rng = random.Random(seed)
    top, spelling, router = rng.choice([1, 2, 3]), SPELLINGS[seed % 3], ROUTERS[seed // 3 % 4]
    sizes = rng.choice([1, 1, 2, 3, 19]), rng.choice([4, 5, 13]), top, rng.choice([8, 72]), rng.choice([8, 40])
    mixture = Mixture(*sizes, spelling, router, rng.choice(GATES), rng.random() < 0.3, rng.random() < 0.5)
    dtype, where = rng.choice([torch.float32, torch.float16]), CPU if seed >= 15 else H100
    case = Case(RULE, mixture, mixture.tensors(dtype), WEIGHTS, where)
    assert (CHOICE in case.proposal.summary) == (router != "sigmoid" and where is H100)
    config = rng.choice(case.configs)
    config |= {"VALUES": 256} if "VALUES" in config else {"BK": 32, "SPARSE": rng.random() < 0.5}  # several steps
    assert _error(case, config) < (2e-6 if dtype == torch.float32 else 2e-3), mixture


@pytest.mark.parametrize("tokens", [1, 3])
def test_weights_are_read_through_their_strides(tokens):
    mixture = Mixture(tokens)
    tensors = mixture.tensors()
    tensors[1:5] = [torch.cat([x, x], -1)[..., : x.shape[-1]] for x in tensors[1:5]]
    assert _error(Case(RULE, mixture, tensors, WEIGHTS, H100)) < 2e-6


@pytest.mark.parametrize("tokens", [1, 4])
def test_unused_experts_are_not_read(tokens):
    mixture = Mixture(tokens, count=16, biased=True)
    tensors = mixture.tensors()
    unused = torch.ones(16, dtype=torch.bool).index_fill(0, mixture.route(tensors[0])[1].flatten(), False)
    for weight in tensors[3:]:
        weight[unused] = math.nan
    assert _error(Case(RULE, mixture, tensors, WEIGHTS, H100)) < 2e-6


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_choice_is_exact(dtype, cuda_ties):
    least, inf = torch.finfo(dtype).tiny, math.inf
    rows = [[1, 2, 2, 2, 0], [-0.0, 0, -1, 0, 0], [-3, -1, -2, -1 - 2**-10, -inf], [-least, least / 4, 0, least, -1]]
    rows += [[-inf, -inf, -inf, 1, -inf], [-inf] * 5, [1, 2, -math.nan, 3, 4], [1, inf, 0, 2, math.nan]]
    logits = torch.tensor(rows, dtype=dtype)
    mixture = Mixture(len(rows), count=5, router="chosen first")
    module = Case(RULE, mixture, mixture.tensors(dtype), WEIGHTS, H100).replacement().launching_with(launch_now)
    chosen, shares = module["routed"](logits, 2, False, 1.0)
    expected_shares, expected = mixture.route(logits.double())
    assert chosen.tolist() == expected.tolist()
    torch.testing.assert_close(shares, expected_shares.float(), equal_nan=True)


@pytest.mark.parametrize(
    ("mixture", "dtype"),
    [
        (Mixture(1, 4, spelling="sorted"), torch.float16),
        (Mixture(5, 3, spelling="guarded", router="chosen first", gate="interleaved", biased=True), torch.float32),
    ],
)
def test_it_passes_the_gates(mixture, dtype, any_dtype, cuda_ties):
    assert_gated(RULE, mixture, mixture.tensors(dtype), WEIGHTS, H100)


@pytest.mark.parametrize(
    ("right", "wrong"), [("if AMONG_ALL", "if not AMONG_ALL"), ("tl.where(bits < 0, -(", "tl.where(bits < 0, (")]
)
def test_the_gates_stop_wrong_routing(right, wrong, any_dtype, cuda_ties):
    mixture = Mixture(1, 4, spelling="sorted")
    case = Case(RULE, mixture, mixture.tensors(torch.float16), WEIGHTS, H100)
    assert right in case.proposal.source
    faulty, count = LoadedReplacement(case.proposal.source.replace(right, wrong)), len(case.data)
    judge = RegionGate(case.region, [*case.data, *case.weights], to_module(case.region), 0, None).judge
    assert "times the yardstick" in judge(faulty, lambda *xs: faulty.run(xs[:count], xs[count:])).detail


def _changed(mixture, **methods):
    return type("Changed", (Mixture,), methods)(**dataclasses.asdict(mixture))


def _sorted_with(change):
    return _changed(Mixture(3, spelling="sorted"), sort=lambda self, experts: change(*Mixture.sort(self, experts)))


DECLINED = {
    "many tokens": Mixture(33),
    "smallest scores": _changed(Mixture(), route=lambda _, logits: logits.topk(2, largest=False)),
    "other experts": _changed(Mixture(), route=lambda _, logits: ((top := logits.topk(2))[0], top[1] - 1)),
    "a clamp that bites": _changed(Mixture(), route=lambda _, logits: ((top := logits.topk(2))[0], top[1].clamp(1))),
    "a guard that bites": _changed(
        Mixture(3, spelling="guarded"), guard=lambda _, rows, experts: rows.masked_fill((experts >= 5)[:, None], 0.0)
    ),
    "another order": _sorted_with(lambda experts, _, ends: (experts, experts.sort()[1], ends)),
    "other bins": _sorted_with(lambda x, order, _: (x, order, x.float().histc(6, 0, 12).cumsum(0, dtype=torch.int32))),
    "sorted downward": _changed(Mixture(3, spelling="sorted"), sort=lambda self, x: Mixture.sort(self, x, True)),
    "sorted twice": _changed(Mixture(3, spelling="sorted"), unsort=lambda _, rows, order: rows[order]),
    "left sorted": _changed(Mixture(3, spelling="sorted"), unsort=lambda _, rows, order: rows),
    "overlapping halves": _changed(Mixture(), activate=lambda _, x: x[:, :8].sigmoid() * x[:, 4:12]),
    "a norm inside": _changed(Mixture(gate="none"), activate=lambda _, x: x.softmax(1)),
}


@pytest.mark.parametrize("name", DECLINED)
def test_it_declines(name):
    assert not _found(DECLINED[name], DECLINED[name].tensors(torch.bfloat16))[1]


def test_a_16_bit_softmax_is_left_to_torch():
    mixture = _changed(Mixture(), route=lambda _, logits: logits.softmax(1).topk(2))
    graph, (proposal,) = _found(mixture, mixture.tensors(torch.bfloat16))
    assert CHOICE not in proposal.summary
    assert "_softmax" in [graph.nodes[i].name for i in proposal.site.inputs]


@pytest.mark.parametrize(("spelling", "count", "most"), [("guarded", 6, 20), ("gathered", 16, 3)])
def test_it_serves_a_range(spelling, count, most, any_dtype):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = torch.nn.ParameterList(tensors[3:])

        def forward(self, logits, x, residual):
            return mixture(logits, x, residual, *self.weights.parameters())

    mixture, tokens = Mixture(3, count, spelling=spelling), {0: Dim("tokens", min=2, max=most)}
    tensors = mixture.tensors(torch.bfloat16)
    spec = Spec(Layer().eval(), tuple(tensors[:3]), dynamic_shapes=[tokens] * 3)
    captured = CapturedModel(spec, Settings({}, 0, None, None))
    (proposal,) = (one for one in range_proposals(captured.trace().calls[0], H100) if one.rule == RULE)
    replacement = LoadedReplacement(proposal.source)
    assert gate_open_sizes(captured, 0, proposal.source, (replacement.config, {}), [proposal.site]).status == "passed"
    for size in (2, most):
        fixed = dataclasses.replace(mixture, tokens=size)
        case = Case(RULE, fixed, fixed.tensors(torch.float16), WEIGHTS, H100)
        case.proposal = msgspec.structs.replace(case.proposal, source=proposal.source.replace("bfloat16", "float16"))
        assert _error(case, replacement.config | {"size_tokens": size}) < 2e-3


BLOCKS = {
    "qwen3_moe": ("Qwen3Moe", "SparseMoeBlock", "batched_mm", 1),
    "mixtral": ("Mixtral", "SparseMoeBlock", "grouped_mm", 1),
    "qwen2_moe": ("Qwen2Moe", "SparseMoeBlock", "grouped_mm", 1),
    "gpt_oss": ("GptOss", "MLP", "batched_mm", 8),
    "deepseek_v3": ("DeepseekV3", "MoE", "grouped_mm", 8),
}


@pytest.mark.parametrize("family", BLOCKS)
def test_it_takes_transformers_experts(family):
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    prefix, suffix, implementation, tokens = BLOCKS[family]
    config = getattr(module, f"{prefix}Config")(experts_implementation=implementation)
    with torch.device("meta"):
        block, x = (
            getattr(module, prefix + suffix)(config).bfloat16().eval(),
            torch.empty(tokens, 1, config.hidden_size),
        )
    graphs = []

    def backend(traced, inputs):
        functional = trace(traced, inputs)
        graphs.append(from_module(functional.module, weight_positions(functional, block))[0])
        return lambda *_: [None] * len(traced.graph.output_node().args[0])

    def first(x):
        return found[0] if isinstance(found := block(x), tuple) else found

    torch.compiler.reset()
    with torch.no_grad():
        torch.compile(first, backend=backend, fullgraph=True)(x.bfloat16())
    (proposal,) = propose(graphs[0], H100, only=[RULE])
    assert (CHOICE in proposal.summary) == (family != "deepseek_v3")
    outside = {node.name for i, node in enumerate(graphs[0].nodes) if i not in proposal.site.nodes}
    assert outside.isdisjoint({"_grouped_mm", "bmm", "sort", "histc", "index"})
    assert outside.issuperset({"sigmoid", "add"}) or family != "qwen2_moe"  # the shared expert's epilogue


REAL = [
    Mixture(1, 128, 8, 2048, 768, "sorted"),
    Mixture(32, 128, 8, 2048, 768, "guarded"),
    Mixture(2, 8, 2, 4096, 14336, router="among all"),
    Mixture(3, 64, 6, 2048, 1408, router="sigmoid"),
    Mixture(4, 32, 4, 2880, 2880, "sorted", "chosen first", "interleaved", turned=True, biased=True),
]


@pytest.mark.parametrize(("arch", "shared"), [(80, 166_912), (86, 101_376), (89, 101_376)])
def test_it_compiles_for_older_gpus(arch, shared):
    for mixture in (Mixture(1, 8, 2, 512, 256), Mixture(32, 8, 2, 512, 256, router="chosen first")):
        graph, (proposal,) = _found(mixture, mixture.tensors(torch.bfloat16), environment(f"sm_{arch}"))
        region = extract(graph, proposal.site)
        data, weights = split_inputs(region, [allocate(region.tensor(i), "meta") for i in region.inputs])
        kernels = cross_compile(LoadedReplacement(proposal.source), data, weights, arch)
        assert max(kernel.metadata.shared for kernel in kernels) <= shared


@pytest.mark.gpu
@pytest.mark.parametrize("mixture", REAL)
def test_it_passes_the_gates_on_a_gpu(mixture):
    assert_gated(RULE, mixture, mixture.tensors(torch.bfloat16, "cuda"), WEIGHTS)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(("tokens", "count", "top"), [(1, 8, 2), (32, 60, 4), (32, 128, 8), (4, 1024, 16)])
def test_cuda_gives_a_tie_to_the_lowest_index(tokens, count, top, dtype):
    """The kernel relies on it, and torch does not promise it."""
    scores = torch.randint(3, (tokens, count), generator=torch.Generator().manual_seed(0)).to("cuda", dtype)
    expected = scores.sort(descending=True, stable=True)[1][:, :top]
    assert scores.topk(top)[1].sort()[0].equal(expected.sort()[0])
