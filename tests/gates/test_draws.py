import math

import pytest
import torch
import torch.nn.functional as F
from stand_ins import judge, rand, randn

from kopt.gates.harness.guard_bands import BandedTensor
from kopt.gates.numerics import draws
from kopt.graph import tensors
from kopt.graph.trace import trace_function

LAYOUTS = {
    "transposed": lambda x: x.T,
    "sliced": lambda x: x[1:, 3::2],
    "expanded": lambda x: x[:1].expand(5, -1),
    "overlapping": lambda x: x.flatten().unfold(0, 8, 3),
    "scalar": lambda x: x[2, 2],
    "complex": lambda x: torch.view_as_complex(x.view(8, 8, 2)),
}


def all_draws(fn, inputs, weights=0):
    source = draws.Draws(trace_function(fn, inputs, weights), inputs)
    return {name: source.make(name, seed) for seed, name in enumerate(source.names())}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_draw_keeps_the_strides_and_leaves_the_real_input_alone(layout):
    memory = randn(8, 16)
    x, before = LAYOUTS[layout](memory), memory.clone()
    for name, (drawn,) in all_draws(torch.sin, [x]).items():
        assert (drawn.shape, drawn.stride(), drawn.dtype) == (x.shape, x.stride(), x.dtype)
        assert drawn.isfinite().all() and torch.equal(drawn, x) == (name == draws.REAL)
    assert judge(lambda x: x * 3, lambda x: x + x + x, [x]).status == "passed"
    assert torch.equal(memory, before)


def test_a_seed_decides_a_draw():
    source = draws.Draws(trace_function(torch.sin, [randn(8)]), [randn(8)])
    first, again, other = (source.make(draws.RANDOM, seed)[0] for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_indices_are_reordered_unless_that_could_put_them_out_of_range():
    x, index = randn(8, 4), torch.tensor([7, 5, 3, 0])
    reordered = {tuple(drawn[1].tolist()) for drawn in all_draws(lambda x, i: x[i], [x, index]).values()}
    assert reordered == {(7, 5, 3, 0), (0, 3, 5, 7)}
    assert all(drawn[1] is index for drawn in all_draws(lambda x, i: x[i + torch.arange(4)], [x, index]).values())
    places = rand(4) * 8
    assert all(drawn[1] is places for drawn in all_draws(lambda x, p: x[p.long()], [x, places]).values())


def test_masks_keep_their_values_and_additive_masks_their_holes():
    x, keep = randn(8, 8), torch.ones(8, 8).tril()
    additive = keep.log()
    for drawn in all_draws(lambda x, a, b, c: x * a + b + c, [x, keep, additive, additive + x]).values():
        assert set(drawn[1].unique().tolist()) == {0, 1} and set(drawn[2].unique().tolist()) == {0, -math.inf}
        assert torch.equal(drawn[3].isfinite(), keep.bool())


def test_ones_are_a_mask_beside_other_numbers_and_else_are_drawn_both_ways():
    ones = torch.ones(8, 8)
    assert all(set(m.unique().tolist()) <= {0, 1} for _, m in all_draws(torch.mul, [randn(8, 8), ones]).values())
    assert judge(torch.mul, lambda a, b: a.abs() * b, [ones, ones.clone()]).status == "failed"
    assert judge(torch.mul, lambda a, b: b * a, [ones, ones.clone()]).status == "passed"
    assert judge(lambda m, x: x * (m == 1), lambda m, x: x * (m[:1] == 1), [ones, ones.clone()]).status == "failed"
    drawn = all_draws(torch.mul, [ones, randn(8, 8)], weights=1)
    assert set(drawn[draws.RANDOM][0].unique().tolist()) == {0, 1} and (drawn["negated"][0] == -1).all()


@pytest.mark.parametrize(
    ("fn", "masked"),
    [
        (lambda q, k, m: (q @ k.mT / 4 + m).softmax(-1), [False, False, True]),
        (lambda q, k, m: F.scaled_dot_product_attention(q, k, k, m), [False, False, True]),
        (lambda q, k, m: (q * 2 + k * -2).log_softmax(-1) + m, [True, False, False]),
    ],
)
def test_only_what_is_added_to_scores_is_masked(fn, masked):
    drawn = all_draws(fn, [randn(1, 2, 8, 8, seed=seed) for seed in range(3)])
    assert [bool(x.isneginf().any()) for x in drawn[draws.MASKED]] == masked
    assert all(x.isfinite().any(-1).all() for x in drawn[draws.MASKED]) and draws.PAST_FLOAT16 not in drawn


def test_values_pass_the_range_of_float16_only_in_a_region_without_it():
    assert all_draws(torch.sin, [randn(64)])[draws.PAST_FLOAT16][0].half().isinf().any()
    assert draws.PAST_FLOAT16 not in all_draws(lambda x: x.half().sin(), [randn(64)])


def test_redrawn_weights_change_sign_unless_they_are_variances():
    inputs = [randn(4, 32), torch.zeros(32), torch.ones(32), torch.ones(32)]
    _, mean, variance, gain = all_draws(F.batch_norm, inputs, 3)[draws.WEIGHTS]
    assert mean.any() and variance.min() > 0 > gain.min()


@pytest.mark.parametrize("shape", [(), (5,), (1, 6), (4, 6), (1, 3, 4, 6)])
def test_infinities_are_planted_in_data_and_meet_no_weight_of_zero(shape):
    inputs = [randn(*shape), torch.zeros(shape)]
    source = draws.Draws(trace_function(torch.mul, inputs, 1), inputs)
    for name, negative in ((draws.INFINITY, False), (draws.INFINITIES, bool(shape))):
        x, w = drawn = source.make(name, 0)
        planted = source.plant(name, drawn, 0)
        assert (int(x.isposinf().sum()), bool(x.isneginf().any())) == (1, negative)
        assert int(x.isinf().sum()) == len(planted) and w.isfinite().all() and w.all() and not inputs[1].any()


def test_a_draw_that_leaves_nothing_finite_is_made_milder():
    result = judge(torch.sqrt, torch.sqrt, [rand(16, 64)])
    assert all(draw.group_rho is not None for draw in result.draws if draw.name != draws.PAST_FLOAT16)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_guarded_memory_is_nan_aligned_and_starts_its_own_storage(dtype):
    for serial in (0, 62, 63):
        buffer = BandedTensor(torch.empty(3, 5, dtype=dtype).T, torch.device("cpu"), serial)
        assert buffer.tensor.isnan().all() and buffer.bands[1].view(dtype).isnan().all()
        assert (buffer.tensor.data_ptr() - buffer.bands[0].data_ptr()) % 256 == 0
        assert (buffer.tensor.storage_offset(), buffer.tensor.stride()) == (0, (1, 5))


def test_equal_bits_hold_for_nan_and_tell_the_zeros_apart():
    x = torch.tensor([math.nan, 0.0])
    assert tensors.same_bits(x, tensors.copy(x)) and not tensors.same_bits(x[1:], -x[1:])
