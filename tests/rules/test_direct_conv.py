import random
import re

import pytest
import torch
import torch.nn.functional as F

from kopt.graph.cross_compile import cross_compile
from kopt.rules.conv import direct_conv
from tests.convolutions import IEEE, TAILS, error, meta, normal
from tests.proposals import H100, Case, assert_gated, drafts, scattered

RULE = "direct_conv"


@pytest.mark.parametrize("seed", range(12))
def test_any_geometry_and_layout_matches_float64(seed):
    rng = random.Random(seed)
    rank, transposed = seed % 3 + 1, seed % 2 == 1
    c_in, c_out = rng.choice([(1, 1), (3, 5), (2, 35)] if rank < 3 else [(1, 2), (2, 3)])
    most = (9, 3, 2)[rank - 1], (6, 3, 2)[rank - 1], 2
    kernel, stride, dilation = ([rng.randint(1, top) for _ in range(rank)] for top in most)
    padding, extra = [rng.randint(0, 2) for _ in kernel], [rng.randrange(step) * transposed for step in stride]
    x = scattered(rng, 2, c_in, *(rng.randint(*((20, 70), (5, 9), (5, 6))[rank - 1]) for _ in kernel))
    weight = scattered(rng, *((c_in, c_out) if transposed else (c_out, c_in)), *kernel)

    def fn(x, weight, bias):
        return torch.convolution(x, weight, bias if seed % 5 else None, stride, padding, dilation, transposed, extra, 1)

    case = Case(RULE, fn, [x, weight, scattered(rng, c_out)], 2, IEEE)
    assert error(case, case.run(rng.choice(case.configs))) < 1e-6


@pytest.mark.parametrize("name", TAILS)
def test_a_tail_is_fused_whole_and_keeps_nan(name):
    stride, tail = TAILS[name]

    def conv(x, weight):
        return F.conv_transpose2d(x, weight.transpose(0, 1), None, stride, 1) if stride else F.conv2d(x, weight)

    x, weight = normal((2, 2, 3, 5) if stride else (2, 2, 7, 11), (5, 2, 3, 3))
    x[1, 1, 1, 1] = torch.nan
    case = Case(RULE, lambda x, s, w: tail(conv(x, w * 0.2), s), [x, *normal(conv(x, weight).shape), weight], 1, IEEE)
    assert case.proposal.site.outputs == case.graph.outputs
    torch.testing.assert_close(case.run().double(), case.exact(), rtol=3e-6, atol=3e-6, equal_nan=True)


def test_one_tap_of_a_whole_tile_of_filters_is_paired():
    case = Case(RULE, lambda x, w: F.conv2d(x, w), normal((1, 1, 3, 3), (64, 1, 1, 1)), 1, IEEE)
    assert error(case, case.run()) < 1e-6


def test_it_takes_no_pool_out_of_a_stretch():
    def stem(x, first, second):
        return F.conv2d(F.max_pool2d(F.conv2d(x, first).relu(), 2), second)

    case = Case(RULE, stem, meta((64, 3, 130, 130), (32, 3, 3, 3), (64, 32, 3, 3)), 2, H100)
    assert drafts(RULE, case.graph, H100) and not case.proposals


def test_a_huge_pixel_costs_the_others_no_precision():
    x, weight = normal((1, 3, 9, 11), (4, 3, 2, 3))
    x[0, 1, 4, 5] = -1e30
    case = Case(RULE, lambda x, w: F.conv2d(x, w, padding=1), [x, weight], 1, IEEE)
    magnitude = case.fn(x.double().abs(), weight.double().abs())
    assert ((case.run() - case.exact()).abs() <= 2**-21 * magnitude).all()


def test_it_declines_what_it_cannot_do_or_cannot_win():
    def proposes(*shapes, weights=1, dtype=torch.float32, groups=1):
        conv = F.conv2d if len(shapes[0]) == 4 else F.conv3d
        tensors = meta(*shapes, dtype=dtype)
        return bool(Case(RULE, lambda x, w: conv(x, w, groups=groups), tensors, weights, H100).proposals)

    thin = (64, 4, 256, 256), (16, 4, 3, 3)
    assert proposes(*thin) and proposes((8, 3, 40, 40, 40), (64, 3, 3, 3, 3))
    assert not proposes(*thin, weights=0)
    assert not proposes(*thin, dtype=torch.bfloat16)
    assert not proposes(thin[0], (16, 2, 3, 3), groups=2)
    assert not proposes((1, 4, 32, 32), thin[1])
    assert not proposes(thin[0], (64, 4, 3, 3))
    assert not proposes(thin[0], (16, 4, 13, 13))
    assert not proposes((64, 16, 256, 256), (16, 16, 3, 3))


@pytest.mark.parametrize(("window", "last"), [(2, "getitem"), (16, "relu")])
def test_a_pool_that_would_leave_threads_idle_stays_outside(window, last):
    tensors = meta((64, 3, 130, 130), (16, 3, 3, 3))
    case = Case(RULE, lambda x, w: F.max_pool2d(F.conv2d(x, w).relu(), window), tensors, 1, H100)
    assert case.region.nodes[case.region.outputs[0]].name == last


@pytest.mark.parametrize(("batch", "c_in", "pooled"), [(120, 3, [True, False]), (2000, 1, [True])])
def test_where_the_estimate_is_close_both_forms_are_timed(batch, c_in, pooled):
    tensors = meta((batch, c_in, 20, 30, 30), (20, c_in, 3, 3, 3))
    case = Case(RULE, lambda x, w: F.conv3d(x, w).amax(2), tensors, 1, H100)
    assert ["amax" in proposal.summary for proposal in case.proposals] == pooled


def test_the_largest_tile_is_also_tried_with_one_warp():
    case = Case(RULE, lambda x, w: F.conv2d(x, w), meta((64, 2, 258, 258), (16, 2, 3, 3)), 1, H100)
    alone, shared, *_ = case.configs
    assert alone == shared | {"WARPS": 1, "BP": shared["BP"] // shared["WARPS"]} != shared


def test_channels_that_do_not_fit_a_thread_are_mixed_outside():
    tensors = meta((8, 3, 40, 40, 40), (2 * direct_conv._WIDEST, 3, 3, 3, 3))
    case = Case(RULE, lambda x, w: F.conv3d(x, w).softmax(1), tensors, 1, H100)
    assert case.region.nodes[case.region.outputs[0]].name == "convolution"


def test_its_loop_is_loads_and_multiply_adds_alone():
    case = Case(RULE, lambda x, w: F.conv2d(x, w), meta((64, 2, 258, 258), (16, 2, 3, 3)), 1, H100)
    config = case.configs[-1]
    (kernel,) = cross_compile(case.replacement(config), case.data, case.weights)
    (loop,) = re.findall(r"\n(\$L__BB\w+):(.*?)bra\s+\1;", kernel.asm["ptx"], re.DOTALL)
    cells = config["BP"] // (32 * config["WARPS"])
    assert loop[1].count("fma.rn.f32") == 6 * 16 * cells and loop[1].count("ld.global") == 6 * (cells + 8)
    assert "shared" not in loop[1]


def test_it_passes_the_gates():
    tensors = normal((2, 2, 6, 9), (3, 2, 2, 2), (3,))
    assert_gated(RULE, lambda x, w, b: F.conv2d(x, w, b, padding=1).tanh(), tensors, 2, IEEE)


ON_GPU = {
    "volume": (lambda x, w, b: F.conv3d(x, w, b).softmax(1), (32, 3, 16, 32, 32), (24, 3, 3, 3, 3), (24,)),
    "pool": (lambda x, w, b: F.max_pool2d(F.conv2d(x, w, b, 1, 2).relu(), 2), (64, 2, 128, 128), (9, 2, 5, 5), (9,)),
    "phases": (lambda x, w, b: F.conv_transpose3d(x, w, b, 2, 1), (16, 4, 24, 24, 24), (4, 40, 3, 3, 3), (40,)),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_GPU)
def test_realistic_cases_pass_the_gates_on_a_gpu(name):
    fn, *shapes = ON_GPU[name]
    x, weight, bias = normal(*shapes, device="cuda")
    assert_gated(RULE, fn, [x, weight * 0.05, bias], 2)
