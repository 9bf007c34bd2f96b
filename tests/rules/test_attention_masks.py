"""flash_attention with the masks, soft caps and biases of real models, in 16 bits."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from infinities import assert_same
from proposals import H100, Case, assert_gated, environment

from kopt._torch.serving import interpreter
from kopt.graph.cross_compile import cross_compile
from kopt.pipeline.device.region_counters import resources
from kopt.rules.attention import skipping

aten = torch.ops.aten
HALF = torch.float16
pytestmark = pytest.mark.filterwarnings("ignore:All-NaN slice")  # NumPy's, from the interpreter


@pytest.fixture
def short_rows(monkeypatch):
    for name in ("_KEYS", "_KEYS_OF_DATA", "_SKIPS_FROM"):
        monkeypatch.setattr(skipping, name, 1)


def heads(batch, count, m, n, width, dtype=HALF, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    made = (torch.randn(batch, rows, count, width, generator=generator) for rows in (m, n, n))
    return [x.to(device, dtype).transpose(1, 2) for x in made]


def band(m, n, before, after, lengths, device="cpu"):
    rows, keys = torch.arange(m)[:, None], torch.arange(n)
    return ((keys >= rows - before) & (keys <= rows + after) & (keys < torch.tensor(lengths).view(-1, 1, 1, 1))).to(
        device
    )


def exact(made, *tensors):
    return made.fn(*(x.double() if x.is_floating_point() else x for x in tensors or made.tensors))


def finite_fill(q, k, v, keep):
    """What torch makes of flags for cuDNN."""
    return F.scaled_dot_product_attention(q, k, v, torch.where(keep, 0.0, -65504.0).to(q.dtype))


def dropped(q, k, v, keep):
    return (q @ k.mT * 0.3).masked_fill(~keep, -math.inf).softmax(-1) @ v


def capped(q, k, v, bias):
    scores = (q @ k.mT * 0.5 / 5).tanh() * 5 + bias
    return scores.softmax(-1, dtype=torch.promote_types(q.dtype, torch.float32)).to(q.dtype) @ v


def positioned(q, k, v, keep, table):
    bias = torch.where(keep, table.permute(2, 0, 1), -65504.0).contiguous()
    return F.scaled_dot_product_attention(q, k, v, bias, scale=1.0)


def shifted_windows(q, k, v, table, mask):
    scores = (q * 0.2 @ k.mT + table.permute(2, 0, 1)).unflatten(0, (-1, len(mask))) + mask[:, None]
    return scores.flatten(0, 1).softmax(-1) @ v


def additive(keep, dtype=HALF):
    return torch.where(keep, 0.0, torch.finfo(dtype).min).to(dtype)


@pytest.mark.parametrize("seed", range(6))
def test_any_mask_gives_float64s_answer(seed, short_rows):
    rng = random.Random(seed)
    m, n, fn = (
        rng.choice([17, 70]),
        rng.choice([97, 160]),
        (finite_fill, dropped, F.scaled_dot_product_attention)[seed % 3],
    )
    keep = band(m, n, rng.choice([20, n]), rng.choice([0, 70, n]), [rng.choice([30, n])])
    keep[..., rng.randrange(m), rng.randrange(n)] ^= True
    mask = additive(keep) + (torch.arange(n) == 40).half() if seed % 3 == 2 else keep
    made = Case("flash_attention", fn, [*heads(1, 3, m, n, 8), mask], seed % 2)
    assert "spans_of_" in made.proposal.source
    tiling = {"BM": rng.choice([32, 64]), "BN": [64, 32, 32, 128, 16, 64][seed], "SKIP": True}
    # Beside -65504, float32 keeps a score to 2**-9.
    assert_same(made.run(made.configs[0] | tiling), exact(made), 2e-2)


@pytest.mark.parametrize("fn", [finite_fill, capped])
def test_hidden_blocks_are_skipped_on_each_call_unless_they_hold_a_nan(fn, short_rows, monkeypatch):
    q, k, v = heads(1, 2, 32, 128, 8)
    masks = [band(32, 128, 128, 128, [length]) for length in (128, 50)]
    example, padded = map(additive, masks) if fn is capped else masks
    made, usual = Case("flash_attention", fn, [q, k, v, example]), interpreter.interpret
    replacement = made.replacement(made.configs[0] | {"BN": 32, "SKIP": True})

    def run(*tensors):
        order = [made.graph.base(i) for i in made.proposal.site.inputs]
        return replacement.run([tensors[i] for i in order], ())[0].view_as(q), exact(made, *tensors)

    for i, value in [(1, math.nan), (2, math.inf)]:
        spoiled = [q, k.clone(), v.clone(), padded]
        spoiled[i][0, 1, 100, 3] = value
        found, wanted = run(*spoiled)
        assert wanted[0, 1].isnan().any()
        assert_same(found, wanted, 5e-3)

    def spoiling_after_the_surveys(kernel, grid, arguments):
        """Only a block that is read can then show its NaN, and only bits that are read can hide a key."""
        if kernel.__name__ == "flash_attention":
            values, mask = arguments["v"].clone(), arguments["mask"].clone()
            values[..., 64:, :] = math.nan
            (mask[..., :32] if fn is capped else mask[..., 0, :]).fill_(math.nan if fn is capped else 0)
            arguments = arguments | {"v": values, "mask": mask}
        usual(kernel, grid, arguments)

    monkeypatch.setattr(interpreter, "interpret", spoiling_after_the_surveys)
    assert_same(*run(q, k, v, padded), 5e-3)


@pytest.mark.parametrize(("dtype", "bound"), [(HALF, 5e-3), (torch.float32, 1e-5)])
def test_a_position_bias_under_flags_is_never_spread_over_the_batch(dtype, bound, short_rows):
    keep, table = band(20, 37, 37, 37, [37, 9]), torch.randn(20, 37, 2, generator=torch.Generator().manual_seed(0))
    keep[..., 5], table[:, 5] = False, math.nan  # which the flags drop
    made = Case("flash_attention", positioned, [*heads(2, 2, 20, 37, 8, dtype), keep, table.to(dtype)], 1)
    assert max(made.region.tensor(i).numel for i in made.region.inputs) < 2 * 2 * 20 * 37
    assert "aten.where" not in made.proposal.source
    assert_same(made.run(), exact(made), bound)


def windows(count, batch, width, dtype=HALF, device="cpu"):
    table, regions = torch.randn(49, 49, count), torch.randint(2, (batch // 2, 49, 1))
    others = table, (regions != regions.mT) * -100.0
    return [*heads(batch, count, 49, 49, width, dtype, device), *(x.to(device, dtype) for x in others)]


def test_shifted_windows_load_a_bias_and_a_mask_whose_rows_are_padded():
    torch.manual_seed(0)
    made = Case("flash_attention", shifted_windows, windows(2, 4, 8), 2)
    assert [x.shape[-1] for x in made.replacement().prepare(made.weights)] == [64, 64]
    assert_same(made.run(), exact(made), 5e-3)


def test_a_soft_cap_under_a_surveyed_mask_passes_the_gates(short_rows):
    assert_gated("flash_attention", capped, [*heads(1, 2, 17, 40, 8), additive(band(17, 40, 9, 9, [35]))])


def on_meta(fn, count, length, width, where):
    q = torch.empty(16, length, count, width, dtype=torch.bfloat16, device="meta").transpose(1, 2)
    mask = torch.empty(16, 1, length, length, dtype=q.dtype if fn is capped else torch.bool, device="meta")
    return Case("flash_attention", fn, [q, q.clone(), q.clone(), mask], 0, where)


def test_two_programs_fit_a_hopper_multiprocessor(monkeypatch):
    monkeypatch.delenv("DISABLE_PTXAS_OPT", raising=False)
    made = on_meta(dropped, 12, 1024, 64, H100)
    *_, kernel = cross_compile(made.replacement(made.configs[2]), made.data, made.weights)
    used = resources(kernel)
    assert used.spilled_bytes == 0
    assert 2 * used.registers * 32 * kernel.metadata.num_warps <= 2**16 and 2 * used.shared_bytes < 220 * 1024


def test_a_capped_head_of_256_fits_the_smallest_gpu():
    made = on_meta(capped, 8, 1024, 256, environment("sm_86"))
    assert all(x.metadata.shared <= 99 * 1024 for x in cross_compile(made.replacement(), made.data, made.weights, 86))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fn", "batch", "count", "length", "width", "before", "after"),
    [
        (F.scaled_dot_product_attention, 4, 12, 1024, 64, 64, 64),
        (F.scaled_dot_product_attention, 32, 12, 256, 64, 256, 256),
        (F.scaled_dot_product_attention, 2, 16, 1500, 128, 1500, 0),
        (capped, 2, 8, 1024, 256, 512, 0),
        (positioned, 8, 8, 500, 64, 500, 500),
    ],
)
def test_masks_pass_the_gates_on_a_gpu(fn, batch, count, length, width, before, after):
    keep = band(length, length, before, after, [length - i * length // (2 * batch) for i in range(batch)], "cuda")
    tensors = heads(batch, count, length, length, width, torch.bfloat16, "cuda")
    tensors += [additive(keep, torch.bfloat16) if fn is capped else keep]
    tensors += [torch.randn(length, length, count).to(tensors[0])] if fn is positioned else []
    assert_gated("flash_attention", fn, tensors, weights=int(fn is positioned))


@pytest.mark.gpu
def test_shifted_windows_pass_the_gates_on_a_gpu():
    assert_gated("flash_attention", shifted_windows, windows(3, 128, 32, torch.bfloat16, "cuda"), weights=2)
