import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from architectures import traced
from proposals import H100, Case, assert_gated, drafts, environment, proposed_by

from kopt.gates.static import compiled_kernels
from kopt.graph.convert import tensor_type
from kopt.graph.printing import op_names
from kopt.graph.regions import Cutter
from kopt.graph.replacement import LoadedReplacement
from kopt.graph.trace import trace_function
from kopt.pipeline.device.region_counters import resources

RULE = "cached_attention"
SMALL = {"SPAN": 16, "BN": 16, "PARTS": 2}


def halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def partly(x, cos, sin):
    r = x.shape[-1] // 4 * 2
    return torch.cat([halves(x[..., :r], cos[..., :r], sin[..., :r]), x[..., r:]], -1)


def interleaved(x, cos, sin):
    cos, sin = (t[..., : x.shape[-1] // 2].repeat_interleave(2, -1) for t in (cos, sin))
    return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


def in_pairs(x, cos, sin):
    pairs, (cos, sin) = x.unflatten(-1, (-1, 2)), (t[..., : x.shape[-1] // 2] for t in (cos, sin))
    real, imaginary = pairs[..., 0], pairs[..., 1]
    return torch.stack([real * cos - imaginary * sin, imaginary * cos + real * sin], -1).flatten(-2)


def unrotated(x, cos, sin):
    return x


def rms(x, gain):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6) * (1.0 + gain.to(wide.dtype))).to(x.dtype)


def fused(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask)


def spelled(q, k, v, mask):
    return (q @ k.mT * q.shape[-1] ** -0.5 + torch.where(mask, 0.0, -math.inf).to(q.dtype)).softmax(-1) @ v


def capped(q, k, v, mask):
    return ((q @ k.mT / 8).tanh() * 2).masked_fill(~mask, -math.inf).softmax(-1) @ v


def sunk(q, k, v, mask):
    scores = q @ k.mT / 4 + torch.where(mask, 0.0, -math.inf).to(q.dtype)
    sinks = torch.linspace(-2, 6, q.shape[1], device=q.device).half().to(q.dtype).view(1, -1, 1, 1)
    joined = torch.cat([scores, sinks.expand(q.shape[0], -1, 1, -1)], -1)
    return (joined - joined.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v


def step(qkv, cos, sin, mask, filled, keys, values, gain, rotary=halves, normed=False, attend=fused, counts=True):
    """From a fused projection's result. Without `counts`, `filled` is an index, and may be negative."""
    batch, kv, _, d = keys.shape
    q, k, v = (x.view(batch, 1, -1, d) for x in qkv.split([qkv.shape[1] - 2 * kv * d, kv * d, kv * d], 1))
    q, k = (rotary((rms(x, gain) if normed else x).transpose(1, 2), cos[:, None], sin[:, None]) for x in (q, k))
    slot = torch.arange(1, device=qkv.device) + filled if counts else filled
    new = [
        cache.index_copy(2, slot, x) if counts else torch.ops.aten.index_put(cache, [None, None, slot], x)
        for cache, x in ((keys, k), (values, v.transpose(1, 2)))
    ]
    out = attend(q, *(x[:, :, None].expand(-1, -1, q.shape[1] // kv, -1, -1).flatten(1, 2) for x in new), mask)
    out, after = out.transpose(1, 2).flatten(2), filled + 1
    keys.copy_(new[0]), values.copy_(new[1])
    if counts:
        filled.copy_(after)
    return out


def example(batch, kv, group, n, d, filled, dtype=torch.float16, device="cpu"):
    normal = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    angles, mask = normal(batch, 1, d), (torch.arange(n) <= filled).repeat(batch, 1, 1, 1)
    mask[1:, ..., : filled // 2] = False
    floats = normal(batch, kv * (group + 2) * d), angles.cos(), angles.sin(), *normal(2, batch, kv, n, d), normal(d) / 4
    floats = [x.to(device, dtype, copy=True) for x in floats]
    return [*floats[:3], mask.to(device), torch.tensor(filled, device=device), *floats[3:]]


def assert_same_step(fn, tensors, change=lambda tensors: None, **config):
    """The result and both caches against float64, with NaN in the same places. `change` alters the inputs first."""
    case = Case(RULE, fn, [x.clone() for x in tensors], 1, H100)
    for ours, given in zip(case.tensors, tensors, strict=True):
        ours.copy_(given)
    change(case.tensors)
    exact = [x.double() if x.is_floating_point() else x.clone() for x in case.tensors]
    wanted, replacement = fn(*exact), case.replacement()
    replacement = case.replacement(replacement.config | config)
    (result,) = replacement.run(case.data, replacement.prepare(case.weights))
    found = [result.reshape(wanted.shape), *case.tensors[4:7]]
    for x, y in zip(found, [wanted, *exact[4:7]], strict=True):
        torch.testing.assert_close(x.to(y.dtype), y, rtol=4e-3, atol=4e-3, equal_nan=True)
    return case


@pytest.mark.parametrize(
    ("rotary", "normed", "attend", "group"),
    [
        (halves, True, fused, 3),
        (partly, True, spelled, 1),
        (interleaved, False, fused, 17),
        (in_pairs, True, capped, 2),
        (unrotated, False, fused, 4),
        (halves, False, sunk, 3),
    ],
)
def test_a_step_matches_float64_and_leaves_no_op_outside(rotary, normed, attend, group):
    rng = random.Random(rotary.__name__)
    n, sizes = rng.randrange(17, 40), [*rng.sample([1, 2], 2), group]
    tensors = example(*sizes, n, rng.choice([8, 16, 20]), rng.randrange(n))
    case = assert_same_step(partial(step, rotary=rotary, normed=normed, attend=attend), tensors, **SMALL)
    assert not op_names(case.graph, (i for i in range(len(case.graph.nodes)) if i not in case.proposal.site.nodes))


@pytest.mark.parametrize("index", [0, -1])
def test_a_slot_may_be_given_by_an_index(index):
    tensors = example(1, 1, 2, 20, 16, 19)
    tensors[4] = torch.tensor([index])
    assert_same_step(partial(step, counts=False), tensors, **SMALL)


@pytest.mark.parametrize("cache", [5, 6], ids=["key", "value"])
@pytest.mark.parametrize(
    ("slot", "special"), [(3, math.inf), (9, math.nan), (20, math.nan), (20, -math.inf)], ids=str
)  # seen, about to be replaced, and hidden
def test_infinities_and_nans_in_the_cache_count_as_in_eager(special, cache, slot):
    def spoil(tensors):
        tensors[cache][0, 0, slot, 5] = special

    assert_same_step(partial(step, attend=spelled), example(1, 1, 4, 32, 16, 9), spoil, SKIP=1, **SMALL)


@pytest.mark.parametrize("skip", [0, 1])
def test_a_hidden_span_is_multiplied_only_without_skipping(skip):
    case = Case(RULE, step, example(1, 1, 4, 16, 16, 9), 1, H100)
    spoiling = case.proposal.source.replace("tl.dot(rows,", "tl.dot(rows * float('nan'),")
    replacement = LoadedReplacement(spoiling, case.configs[0] | SMALL | {"SKIP": skip})
    case.tensors[3].fill_(False)
    (result,) = replacement.run(case.data, replacement.prepare(case.weights))
    assert result.isnan().any() != skip


def test_a_position_past_the_cache_writes_nothing_and_gives_nan():
    case = Case(RULE, step, example(1, 2, 2, 16, 16, 3), 1, H100)
    case.tensors[4].fill_(16)
    before, replacement = [x.clone() for x in case.tensors[5:7]], case.replacement()
    assert replacement.run(case.data, replacement.prepare(case.weights))[0].isnan().all()
    assert all(map(torch.equal, before, case.tensors[5:7]))


def test_a_step_that_is_needed_elsewhere_stays_outside():
    kept = []

    def rotary(x, cos, sin):
        kept.append(x * cos)
        return kept[-1] + sin

    graph = trace_function(lambda *xs: (step(*xs, rotary=rotary), kept[-1]), example(1, 2, 2, 16, 16, 3), 1)
    (draft,) = drafts(RULE, graph, H100)
    assert op_names(graph, draft.region.site.nodes).count("mul") == 1


@pytest.mark.parametrize(
    ("fn", "dtype", "where"),
    [
        (step, torch.float32, H100),
        (step, torch.float16, environment("sm_75")),
        (partial(step, attend=lambda q, k, v, mask: (q @ k.mT).sin().softmax(-1) @ v), torch.float16, H100),
        (partial(step, attend=lambda q, k, v, mask: fused(q, k.flip(2), v, mask)), torch.float16, H100),
        (partial(step, attend=lambda q, k, v, mask: fused(q.repeat(1, 1, 2, 1), k, v, mask)), torch.float16, H100),
        (lambda *xs: step(*xs[:5], xs[5] * 2, *xs[6:]), torch.float16, H100),
    ],
)
def test_other_attention_is_declined(fn, dtype, where):
    assert not drafts(RULE, trace_function(fn, example(1, 2, 2, 16, 16, 3, dtype), 1), where)


@pytest.mark.parametrize("name", ["qwen3 decode", "phi3 decode"])
def test_a_real_layer_takes_five_regions(name):
    graph = traced(name)[0]
    attention, *products = (x.site for x in proposed_by([RULE, "thin_matmul"], graph, H100))
    assert len(products) == 4 and Cutter(graph).compatible([attention, *products])
    assert len(attention.outputs) == 1 + 3  # the keys, the values and the counter
    layer = set(range(min(products[0].nodes), max(products[-1].nodes)))
    assert not op_names(graph, layer.difference(attention.nodes, *(site.nodes for site in products)))


def test_a_live_call_prepares_nothing():
    case = Case(RULE, partial(step, normed=True), example(1, 2, 2, 16, 16, 3), 1, environment("sm_90", frozen=False))
    assert case.replacement().traced_prepare(tuple(map(tensor_type, case.weights))).nbytes == 0


def test_it_passes_the_gates_on_a_cpu():
    assert_gated(RULE, partial(step, normed=True), example(1, 1, 2, 16, 16, 5), 1, H100)


@pytest.mark.parametrize("arch", [80, 86, 89])
def test_it_fits_gpus_without_dependent_launches(arch):
    where = environment(f"sm_{arch}")
    case = Case(RULE, step, example(1, 1, 4, 512, 128, 5, torch.bfloat16), 1, where)
    for kernel in compiled_kernels(case.replacement(), case.region, where):
        assert kernel.metadata.shared <= 99 * 1024
        assert not kernel.metadata.launch_pdl and not resources(kernel).spilled_bytes


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((1, 8, 4, 2048, 64, 512), {}),
        ((8, 8, 4, 2048, 128, 512), {"normed": True}),
        ((3, 4, 7, 1001, 96, 700), {"rotary": partly, "attend": capped}),
        ((2, 1, 8, 4096, 256, 100), {"rotary": interleaved, "attend": spelled}),
    ],
)
def test_it_passes_the_gates_on_a_gpu(sizes, options):
    assert_gated(RULE, partial(step, **options), example(*sizes, torch.bfloat16, "cuda"), 1)
