"""One draft for a whole range of sizes."""

import pytest
import torch
import torch.nn.functional as F
from projections import Projection, tensors_for
from proposals import H100, environment, range_proposals
from torch import fx, nn
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

from kopt import Spec
from kopt.capture.model import CapturedModel
from kopt.capture.schema import Settings
from kopt.gates.numerics.float64 import Float64
from kopt.gates.static import gate_open_sizes, split_inputs
from kopt.graph.convert import allocate
from kopt.graph.cross_compile import cross_compile
from kopt.graph.rebuild import to_module
from kopt.graph.regions import extract
from kopt.graph.replacement import LoadedReplacement
from kopt.rules.cudnn import group_norm, upsampling
from kopt.rules.matmul import fused_mlp

BATCH, LENGTH, PAST = Dim("batch", min=2, max=4), Dim("length", min=5, max=70), Dim("past", min=3, max=130)
# It declines no kernel for being too small to win.
INTERPRETED = environment("x86_64")
TOLERANCE = {torch.float32: 3e-6, torch.float16: 3e-3}


class Served:
    """The rules' proposals for a model's range."""

    def __init__(self, model, inputs, shapes, where=H100):
        self.captured = CapturedModel(Spec(model.eval(), inputs, dynamic_shapes=shapes), Settings({}, 0, None, None))
        (self.call,) = self.captured.trace().calls
        self.proposals = range_proposals(self.call, where)
        self.rules = {proposal.rule for proposal in self.proposals}

    def check(self, *rules, config=0):
        """Each of these rules' sources traces with symbolic sizes, and is right at the range's corners and inside."""
        assert self.rules.issuperset(rules)
        for proposal in (proposal for proposal in self.proposals if proposal.rule in rules):
            chosen = LoadedReplacement(proposal.source).configs[config]
            result = gate_open_sizes(self.captured, 0, proposal.source, (chosen, {}), [proposal.site])
            assert result.status == "passed", result.detail
            samples = list(zip(self.call.samples, self.captured.calls[0].runs, strict=True))
            for sample, run in samples[:2] + samples[2:-1:3] + samples[-1:]:
                self._compare(proposal, chosen, sample, run.graphs[0].source)

    def _compare(self, proposal, config, sample, source):
        region = extract(sample.graph, proposal.site)
        replacement = LoadedReplacement(
            proposal.source, config | {f"size_{name}": n for name, n in sample.sizes.items()}
        )
        model = fx.Interpreter(source.module, garbage_collect_values=False)
        with torch.no_grad():
            model.run(*source.inputs)
            inputs = [model.env[source.origins[i]] for i in proposal.site.inputs]
            exact = Float64(make_fx(to_module(region))(*inputs))(*inputs)
        data, weights = split_inputs(region, inputs)
        for found, wanted in zip(replacement.run(data, replacement.prepare(weights)), exact, strict=True):
            assert found.shape == wanted.shape
            error = (found - wanted).abs().max() / wanted.abs().max()
            assert error < TOLERANCE[found.dtype], (proposal.rule, sample.sizes)


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_a_norm_before_windows_serves_any_batch():
    class Shifted(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x).roll(-1, 1).unflatten(1, (2, 3)).transpose(1, 2).reshape(-1, 2, 8)

    Served(Shifted(8), (normal(2, 6, 8),), {"x": {0: BATCH}}, INTERPRETED).check("window_norm")


class Excited(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(10, 10, 3), nn.GroupNorm(2, 10), nn.SiLU())
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(10, 3, 1), nn.ReLU(), nn.Conv2d(3, 10, 1))
        self.last = nn.Conv2d(10, 9, 1)

    def forward(self, x):
        x = self.first(x)
        return self.last(x * self.gate(x))


def test_a_group_norm_and_a_squeeze_serve_any_image(monkeypatch):
    monkeypatch.setattr(group_norm, "_LEAST_ELEMENTS", 0)
    where = environment("sm_90", multiprocessors=2)
    served = Served(Excited().half(), (normal(2, 10, 9, 4).half(),), {"x": {0: BATCH, 2: LENGTH}}, where)
    assert any("squeeze-and-excitation, group norms" in proposal.summary for proposal in served.proposals)
    served.check("channels_last")


def test_upsampling_as_dynamo_spells_it_is_folded_for_any_batch(monkeypatch):
    monkeypatch.setattr(upsampling, "_MARGIN", 0)
    model = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(2, 9, 3, padding=1)).half()
    served = Served(model, (normal(2, 2, 4, 5).half(),), {"input": {0: BATCH}})
    assert any(node.name == "_unsafe_index" for node in served.call.samples[0].graph.nodes)
    assert any("upsampling folded in" in proposal.summary for proposal in served.proposals)
    served.check("channels_last")


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.up = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        heads = self.project(x).unflatten(-1, (2, 8)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return self.up(mixed.transpose(1, 2).flatten(2)).relu()


@pytest.mark.parametrize(
    ("dtype", "rules"),
    [(torch.float16, {"fused_matmul", "library_activation"}), (torch.float32, {"split_matmul"})],
)
def test_a_transformer_layer_across_batch_and_length(dtype, rules):
    served = Served(Layer().to(dtype), (normal(3, 20, 16, dtype=dtype),), [{0: BATCH, 1: LENGTH}])
    assert served.rules == {"flash_attention", *rules}
    served.check(*served.rules)


def test_two_narrow_layers_across_batch_and_length(monkeypatch):
    monkeypatch.setattr(fused_mlp, "_LEAST_ROWS", 1)
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)).half()
    Served(model, (normal(3, 20, 16).half(),), [{0: BATCH, 1: LENGTH}]).check("fused_mlp")


class Rotary(nn.Module):
    """With a gated pair in one weight, and a result that goes into a `cat`."""

    def __init__(self):
        super().__init__()
        self.qkv, self.gate_up = nn.Linear(16, 64), nn.Linear(16, 48)

    def forward(self, x, cos, sin):
        gate, up = self.gate_up(x).chunk(2, -1)
        heads = Projection(fused=True)(x, cos, sin, None, None, self.qkv.weight, self.qkv.bias)
        return torch.cat([x, F.silu(gate) * up], -1), *(y.cumsum(-1) for y in heads)


def test_rotary_heads_and_a_gated_cat_across_batch_and_length():
    inputs = tuple(tensors_for(Projection(), 3, 20, 16)[:3])
    served = Served(Rotary().half(), inputs, [{0: BATCH, 1: LENGTH}, {1: LENGTH}, {1: LENGTH}])
    served.check("rotary_matmul", "fused_matmul")


class Cached(nn.Module):
    """Attention with grouped heads over a cache that grows by the new tokens."""

    def __init__(self):
        super().__init__()
        self.norm, self.q, self.k, self.v = nn.LayerNorm(32), nn.Linear(32, 32), nn.Linear(32, 16), nn.Linear(32, 16)

    def forward(self, x, keys, values, visible=None):
        x = self.norm(x)
        q, k, v = (layer(x).unflatten(-1, (-1, 16)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        places = torch.arange(keys.shape[2])
        mask = places <= places[-x.shape[1] :, None] if visible is None else visible[:, None, None]
        k, v = (each[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for each in (keys, values))
        return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2), keys, values


@pytest.mark.parametrize(("dtype", "product"), [(torch.float16, "thin_matmul"), (torch.float32, "split_matmul")])
def test_a_decode_step_whose_keys_are_one_more_than_its_cache(dtype, product):
    x, (keys, values) = normal(3, 1, 32, dtype=dtype), normal(2, 3, 1, 9, 16, dtype=dtype)
    cache = {0: BATCH, 2: PAST}
    inputs = x, keys.clone(), values.clone(), torch.arange(30).view(3, 10) % 4 != 1
    served = Served(Cached().to(dtype), inputs, [{0: BATCH}, cache, cache, {0: BATCH, 1: PAST + 1}])
    served.check("flash_attention", product)


def test_a_prompt_whose_keys_are_the_sum_of_two_dimensions():
    x, (keys, values) = normal(3, 7, 32).half(), normal(2, 3, 1, 9, 16).half()
    cache = {0: BATCH, 2: PAST}
    served = Served(Cached().half(), (x, keys.clone(), values.clone()), [{0: BATCH, 1: LENGTH}, cache, cache])
    served.check("flash_attention", "fused_matmul")


def test_keys_that_programs_share_out_at_the_upper_bound_may_be_very_few():
    cache = {2: Dim("past", min=2, max=600)}
    x, (keys, values) = normal(1, 1, 32).half(), normal(2, 1, 1, 9, 16).half()
    served = Served(Cached().half(), (x, keys.clone(), values.clone()), [None, cache, cache])
    (proposal,) = (proposal for proposal in served.proposals if proposal.rule == "flash_attention")
    assert LoadedReplacement(proposal.source).config["SPLITS"] > 1
    served.check("flash_attention")


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(16, 24)

    def forward(self, x, padding):
        mixed = (x @ x.mT).masked_fill(padding[:, None], -1e4).softmax(-1) @ x
        return self.head(mixed).mean(1)


def test_skipping_hidden_keys_and_summing_tokens_across_batch_and_length():
    sizes = {0: Dim("batch", min=2, max=16), 1: Dim("length", min=16, max=700)}
    served = Served(Padded(), (torch.ones(3, 20, 16), torch.ones(3, 20, dtype=torch.bool)), [sizes, sizes])
    found = {proposal.rule: proposal for proposal in served.proposals}
    assert LoadedReplacement(found["flash_attention"].source).config["SKIP"]
    for proposal in (found["flash_attention"], found["reduce_first"]):
        pinned = LoadedReplacement(proposal.source).config, {}
        result = gate_open_sizes(served.captured, 0, proposal.source, pinned, [proposal.site])
        assert result.status == "passed", result.detail


class Causal(nn.Conv1d):
    def forward(self, x):
        return super().forward(x)[..., : x.shape[-1]]


CONVOLUTIONS = {
    "strided": ("gemm_conv", lambda: [nn.Conv1d(16, 8, 3, 2, 1), nn.GELU()]),
    "transposed": ("gemm_conv", lambda: [nn.ConvTranspose1d(16, 8, 3, 2)]),
    "pooled": ("gemm_conv", lambda: [nn.Conv1d(16, 8, 2), nn.ReLU(), nn.AvgPool1d(2)]),
    "averaged": ("gemm_conv", lambda: [Causal(16, 8, 2, padding=1), nn.ReLU(), nn.AdaptiveAvgPool1d(1)]),
    "depthwise": ("depthwise_conv", lambda: [Causal(16, 16, 4, padding=3, groups=16), nn.SiLU()]),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_across_batch_and_length(name):
    rule, layers = CONVOLUTIONS[name]
    inputs = (normal(3, 16, 20).half(),)
    Served(nn.Sequential(*layers()).half(), inputs, [{0: BATCH, 2: LENGTH}], INTERPRETED).check(rule)


def test_a_float32_convolution_across_batch_height_and_width():
    shapes = [{0: Dim("batch", min=2, max=3), 2: Dim("height", min=4, max=9), 3: Dim("width", min=4, max=21)}]
    model = nn.Sequential(nn.Conv2d(3, 12, 3, padding=1), nn.ReLU())
    served = Served(model, (normal(2, 3, 5, 6),), shapes, INTERPRETED)
    served.check("gemm_conv", config=-1)  # the one with float32's precision
    served.check("direct_conv")


@pytest.mark.parametrize("rule", ["gemm_conv", "direct_conv", "depthwise_conv"])
def test_kernels_that_take_an_images_size_at_run_time_compile(rule):
    model = nn.Conv2d(4, 12, 3, 2, 1, groups=4 if rule == "depthwise_conv" else 1)
    shapes = [{0: BATCH, 2: Dim("height", min=4, max=9), 3: Dim("width", min=4, max=21)}]
    served = Served(model, (normal(3, 4, 5, 6),), shapes, INTERPRETED)
    (proposal,) = (proposal for proposal in served.proposals if proposal.rule == rule)
    region = extract(served.call.samples[0].graph, proposal.site)
    inputs = split_inputs(region, [allocate(region.tensor(i)) for i in region.inputs])
    assert cross_compile(LoadedReplacement(proposal.source), *inputs)
