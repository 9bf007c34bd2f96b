"""Every convolution rule on values that span a wide range, or are not finite."""

import pytest
import torch
import torch.nn.functional as F
from torch.cuda import CUDAGraph

from kopt.graph import kernels
from kopt.graph.rebuild import to_module
from kopt.graph.replacement import LoadedReplacement
from kopt.graph.trace import AtenGraph
from kopt.rules.conv import gemm_conv
from kopt.runtime.prepared import WeightStore
from kopt.runtime.stitching import PlacedReplacement, compile_stitched
from tests.convolutions import IEEE, NOT_FINITE, TF32, WIDE, assert_each_within, normal
from tests.proposals import H100, Case

EXTREMES = WIDE | NOT_FINITE


def bound_of(config):
    return 2 ** (-9.5 * config["HALVES"])


def assert_accurate(case, result, bound):
    magnitude = case.fn(*(x.double().abs() for x in case.tensors))
    assert_each_within(result, case.exact(), bound * magnitude)


@pytest.fixture
def guessing(monkeypatch):
    for name in ("_GUESS_FROM_BYTES", "_GUESS_FROM_PIXELS"):
        monkeypatch.setattr(gemm_conv, name, 0)


@pytest.mark.parametrize("name", EXTREMES)
def test_each_output_of_an_implicit_product_is_as_accurate_as_its_own_terms_allow(name):
    x, w = normal((1, 3, 6, 7), (4, 3, 3, 3))
    EXTREMES[name](x, w)
    case = Case("gemm_conv", F.conv2d, [x, w], 1, TF32)
    for config in (case.configs[0], case.configs[-1]):
        assert_accurate(case, case.run(config), bound_of(config))


FORMS = {
    "groups": lambda x, w: F.conv2d(torch.cat([x, x.flip(2)], 1), w, padding=(1, 2), dilation=(2, 1), groups=2),
    "phases": lambda x, w: F.conv_transpose2d(x, w.transpose(0, 1), stride=(1, 3)),
    "pool": lambda x, w: F.avg_pool2d(F.conv2d(x, w), (2, 1)),
    "pixel_sum": lambda x, w: F.conv2d(x, w).sum((2, 3)),
}


@pytest.mark.parametrize(
    ("form", "name"),
    [("groups", "fill"), ("phases", "faint_rows"), ("pool", "huge_weight"), ("pixel_sum", "ignored_channel")],
)
def test_the_exact_path_serves_every_form_after_a_guess(guessing, form, name):
    x, w = normal((2, 3, 6, 7), (4, 3, 3, 3))
    WIDE[name](x, w)
    case = Case("gemm_conv", FORMS[form], [x, w], 1, IEEE)
    assert_accurate(case, case.run(), 2**-19)


def doubted_and_redone(monkeypatch, x, w):
    """How many tiles the first launch queues, and how many outputs the second writes."""
    found, usual = [], kernels.launch_now

    def launch(call):
        if call.arguments.get("EXACT"):
            call.arguments["y"].fill_(torch.nan)
        usual(call)
        if call.arguments.get("EXACT"):
            found.extend([int(call.arguments["queued"]), int(call.arguments["y"].isfinite().sum())])

    monkeypatch.setattr(kernels, "launch_now", launch)
    Case("gemm_conv", lambda x, w: F.conv2d(x, w, padding=1), [x, w], 1, TF32).run()
    return tuple(found)


def test_a_chance_tiny_value_puts_no_tile_in_doubt(monkeypatch):
    x, w = normal((1, 64, 24, 8), (4, 64, 2, 2))
    x[0, 1, 2, 3], x[0, :, 20:], w[3] = 1e-12, 0, 0
    assert doubted_and_redone(monkeypatch, x, w) == (0, 0)


def test_zeros_among_many_tiny_values_are_in_doubt_but_not_redone(monkeypatch):
    x, w = normal((1, 8, 16, 8), (4, 8, 3, 3))
    x, w[2, 3] = F.silu(x * 12), 1e-30
    x[0, :, :4] = 0
    assert doubted_and_redone(monkeypatch, x, w) == (1, 0)


def test_only_the_tiles_that_are_harmed_are_redone(monkeypatch):
    x, w = normal((2, 4, 16, 8), (4, 4, 3, 3))
    x[1, :, -3:] *= 1e-12
    assert doubted_and_redone(monkeypatch, x, w) == (1, 64 * 4)


@pytest.mark.parametrize("name", NOT_FINITE)
@pytest.mark.parametrize("rule", ["direct_conv", "depthwise_conv"])
def test_plain_multiply_adds_keep_what_is_not_finite(rule, name):
    x, w = normal((1, 3, 6, 7), (3, 3, 3, 3))
    NOT_FINITE[name](x, w)
    case = Case(rule, F.conv2d, [x, w], 1, IEEE)
    assert_accurate(case, case.run(), 2**-19)


@pytest.mark.parametrize("name", [*NOT_FINITE, "lowest_fill"])
def test_three_tf32_products_keep_what_is_not_finite(name):
    def fn(x, w):
        return F.conv2d(F.conv2d(x, w[:, :, 1:2, 1:2], groups=2), torch.ones_like(w[:, :1, :1, :1]), groups=16)

    x, w = normal((1, 16, 4, 5), (16, 8, 3, 3))
    EXTREMES[name](x, w)
    case = Case("channels_last", fn, [x, w], 1, H100)
    replacement = case.replacement()
    assert "one_tap_product" in case.proposal.source
    assert_accurate(case, replacement.run(case.data, replacement.prepare(case.weights))[0], 2**-19)


@pytest.mark.parametrize("name", ["inf", "both_signs", "inf_weight", "nan_weight"])
@pytest.mark.parametrize("form", ["windows as channels", "flipped weights", "one call a phase"])
def test_the_librarys_forms_keep_what_is_not_finite(form, name):
    fn = {
        "windows as channels": lambda x, w: F.conv2d(x, w, stride=3),
        "flipped weights": lambda x, w: F.conv_transpose2d(x, w, padding=2),
        "one call a phase": lambda x, w: F.conv_transpose2d(x, w, stride=2, padding=2, groups=3),
    }[form]
    x, w = normal((1, 3, 6, 7), (3, 3, 3, 3))
    NOT_FINITE[name](x, w)
    case = Case("channels_last", fn, [x, w], 1, H100)
    (replacement,) = (LoadedReplacement(one.source) for one in case.proposals if form in one.summary)
    assert_accurate(case, replacement.run(case.data, replacement.prepare(case.weights))[0], 2**-19)


@pytest.mark.gpu
@pytest.mark.parametrize(("form", "halves"), [("plain", 1), ("phases", 2), ("pool", 1)])
def test_one_cuda_graph_serves_ordinary_and_extreme_values_with_live_weights(guessing, form, halves):
    usual = normal((8, 12, 160, 160), (64, 12, 3, 3), device="cuda")
    case = Case("gemm_conv", FORMS.get(form, F.conv2d), [x.clone() for x in usual], 1, TF32)
    config = next(config for config in case.configs if config["HALVES"] == halves)
    module, placed = (
        to_module(case.region),
        [PlacedReplacement(case.replacement(config), case.region.inputs, case.region.outputs)],
    )
    source, graph = (
        AtenGraph(module, case.region, list(module.graph.nodes), case.tensors, case.tensors, ()),
        CUDAGraph(),
    )
    with torch.no_grad():
        compiled = compile_stitched(source, placed, WeightStore(frozen=False), {})
        compiled(*case.tensors)
        with torch.cuda.graph(graph):
            (result,) = compiled(*case.tensors)
    # Libraries differ on whether an infinite weight meets a transposed convolution's padding.
    names = [*WIDE, "inf", "both_signs", "nan"] if form == "phases" else EXTREMES
    for change in (*map(EXTREMES.get, names), lambda x, w: None):
        change(*(tensor.copy_(values) for tensor, values in zip(case.tensors, usual, strict=True)))
        graph.replay()
        with torch.backends.cudnn.flags(enabled=False):  # some of its algorithms spread a huge value
            assert_accurate(case, result, bound_of(config))
