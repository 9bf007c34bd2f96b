import math

import msgspec
import pytest
import torch
import torch.nn.functional as F
from accuracy_cases import CORRECT, HUGE, WRONG
from emulated_kernels import layer, split_linear
from stand_ins import Plain, judge, judge_with, rand, randn, region_gate

from kopt.bundle.schema import GateResult
from kopt.errors import ReplacementError
from kopt.gates import region
from kopt.gates.numerics import slices
from kopt.gates.static import check_static
from kopt.graph.replacement import LoadedReplacement
from kopt.graph.trace import trace_function

DOUBLE = """
import triton
import triton.language as tl


@triton.jit
def double(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 2 * tl.load(x + at, mask=at < n, other=0), mask=at < n)


def run(x):
    y = x.new_empty(x.shape)
    double[(triton.cdiv(x.numel(), 64),)](x, y, x.numel(), BLOCK=64)
    return y
"""


def twice(x):
    return 2 * x


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_kernel_passes_every_draw(name):
    result = CORRECT[name].judge(0)
    assert (result.status, result.detail, result.blind, result.sliced) == ("passed", "", False, False)
    assert len(result.draws) >= 10 and all(draw.passed for draw in result.draws)


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_kernel_fails_and_the_gate_stops_there(name):
    result = WRONG[name].judge(0)
    assert result.status == "failed"
    assert [draw.passed for draw in result.draws] == [True] * (len(result.draws) - 1) + [False]
    assert WRONG[name].fails_at in (None, result.draws[-1].name)
    assert result.draws[-1].name in result.detail and str(result.draws[-1].seed) not in result.detail
    assert msgspec.json.decode(msgspec.json.encode(result), type=GateResult) == result


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("triton.cdiv(x.numel(), 64)", "x.numel() // 64", "only the last 36 of 100 positions"),
        ("other=0), mask=at < n)", "other=0))", "past the end of a tensor of shape (100,)"),
        ("tl.store(y + at, 2", "tl.store(x + at, 2", "wrote to input 0"),
        ("x + at, mask=at < n, other=0)", "x + at) + 0 * tl.load(x + at + 1)", "only the last 1 of 100 positions"),
    ],
)
def test_a_triton_kernel_must_keep_to_its_tensors(old, new, complaint):
    x = randn(100)
    gate, before = region_gate(twice, [x]), x.clone()
    assert gate.screen(LoadedReplacement(DOUBLE)) is None
    assert complaint in gate.screen(LoadedReplacement(DOUBLE.replace(old, new))).detail
    assert torch.equal(x, before)


@pytest.mark.parametrize("made", ["x.clone()", "x + x", "torch.cat([x[:50], x[50:]])"])
def test_the_result_of_an_op_has_guard_bands_too(made):
    source = "import torch" + DOUBLE.replace("x.new_empty(x.shape)", made)
    gate = region_gate(twice, [randn(100)])
    assert gate.screen(LoadedReplacement(source)) is None
    assert (
        "past the end" in gate.screen(LoadedReplacement(source.replace("other=0), mask=at < n)", "other=0))"))).detail
    )


@pytest.mark.parametrize(
    ("fn", "dtype", "drawn"),
    [
        (lambda x: x.softmax(-1), torch.float32, True),
        (lambda x: x.exp().flatten(0, 1), torch.bfloat16, True),
        (lambda x: x.cumsum(0), torch.float32, True),
        (lambda x: x.exp(), torch.float16, False),
        (lambda x: x / x.abs().max().clamp(min=1e6), torch.float32, False),
        (lambda x: x.sum(), torch.float32, False),
    ],
)
def test_values_are_made_huge_only_where_they_leave_some_outputs_alone(fn, dtype, drawn):
    result = judge(fn, fn, [randn(4, 3, 16, dtype=dtype)])
    assert (result.detail, result.draws[-1].name == HUGE) == ("", drawn)


def test_a_failure_says_what_was_huge_and_the_real_inputs_stay_as_they_were():
    case = WRONG["an unchecked scale for input 1 of a linear layer"]
    inputs = case.inputs(0)
    detail = judge(case.region, case.candidate, inputs, case.weights).detail
    assert "with values 2^40 times larger at index 1 along dimension 1 of input 1, output 0 fails" in detail
    assert all(map(torch.equal, inputs, case.inputs(0)))


def test_a_huge_column_is_found_though_eager_reorders_its_sums():
    source, case = torch.Generator().manual_seed(0), WRONG["an unchecked scale for input 0 of a linear layer"]
    gate = region_gate(case.region, case.inputs(0), 2)

    def atomic(inputs):
        (x, w, b), order = inputs, torch.randperm(64, generator=source)
        return [F.linear(x[:, order], w[:, order], b)]

    gate._runs.eager = atomic
    assert judge_with(gate, Plain(case.candidate), 2).draws[-1].name == HUGE
    assert judge_with(gate, Plain(split_linear), 2).status == "passed"


def test_a_candidate_need_not_hold_back_what_inductor_spreads():
    """As a convolution by FFT does, with a huge pixel or an infinity."""

    def spreading(x):
        return 2 * x + (x.sum() - x.sum()) + (x.nan_to_num(0, 0, 0).abs().amax() > 1e9)

    x = randn(8, 64)
    gate = region.RegionGate(trace_function(twice, [x]), [x], lambda x: [spreading(x)], 0, None)
    assert judge_with(gate, Plain(spreading)).status == "passed"
    assert judge(twice, spreading, [x]).status == "failed"


def test_the_compiled_form_meets_the_huge_values_too():
    case = WRONG["an unchecked scale for input 1 of a linear layer"]
    result = region_gate(F.linear, case.inputs(0), 2).judge(Plain(F.linear), lambda *xs: [case.candidate(*xs)])
    assert result.draws[-1].name == HUGE and "once compiled by Inductor" in result.detail


def test_the_huge_values_share_one_reference_and_excuses_cost_nothing_until_a_value_differs(monkeypatch):
    runs, exact = [], region.RegionRuns.exact
    monkeypatch.setattr(region.RegionRuns, "exact", lambda *args, **kwargs: runs.append(1) or exact(*args, **kwargs))
    result = judge(F.linear, F.linear, layer(32, 64, 48)(0), 2)
    assert result.draws[-1].name == HUGE and len(runs) <= 5 * len(result.draws)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_triton_kernel_passes_in_full(device):
    assert judge_with(region_gate(twice, [randn(100).to(device)]), LoadedReplacement(DOUBLE)).status == "passed"


@pytest.mark.parametrize(
    ("candidate", "complaint"),
    [
        (lambda x: (2 * x).double(), "is torch.float64 (8, 8) on cpu, and the reference is torch.float32 (8, 8)"),
        (lambda x: (2 * x)[:4], "(4, 8)"),
        (lambda x: (2 * x, 2 * x), "there are 2 outputs"),
        (lambda x: x.T, "shares memory with an input"),
        (lambda x: torch.nn.Parameter(2 * x), "must be a plain tensor"),
        (torch.empty_like, "NaN or infinite"),
        (lambda x: torch.fmax(torch.empty_like(x), 2 * x), "on a second run"),
    ],
)
def test_a_replacement_must_return_its_own_tensors_of_the_right_type(candidate, complaint):
    assert complaint in judge(twice, candidate, [randn(8, 8)]).detail


def test_a_prepared_tensor_is_read_only():
    result = judge(torch.mul, lambda x, w: x * w.add_(1), [randn(8), randn(8)], 1, prepare=lambda w: w - 1)
    assert "wrote to prepared tensor 0" in result.detail


def test_an_answer_cached_by_address_fails():
    cache = {}
    result = judge(twice, lambda x: cache.setdefault(x.data_ptr(), 2 * x).clone(), [randn(8, 8)])
    assert (result.status, result.draws[-1].name) == ("failed", "random 1")


def test_the_compiled_form_is_judged_too():
    result = region_gate(twice, [randn(8, 8)]).judge(Plain(twice), lambda x: [2.001 * x])
    assert "once compiled by Inductor" in result.detail


def test_a_sum_whose_order_changes_between_runs_passes():
    source = torch.Generator().manual_seed(0)

    def atomic(x):
        return x[:, torch.randperm(128, generator=source)].sum(1)

    assert judge(lambda x: x.sum(1), atomic, [randn(64, 128)]).status == "passed"


def test_a_constant_output_is_reported_as_blind():
    result = judge(lambda x: x - x.mean(1, keepdim=True), lambda x: x * 0, [randn(64, 1)])
    assert (result.status, result.blind) == ("passed", True)


def test_a_tolerance_admits_a_small_error_and_no_other():
    def off_by(error):
        return judge(torch.sigmoid, lambda x: x.sigmoid() + error, [randn(16, 64)], tolerance=1e-4).status

    assert (off_by(5e-5), off_by(5e-4)) == ("passed", "failed")


def test_references_are_kept_for_later_candidates_while_they_fit(monkeypatch):
    def runs_of_inductor():
        runs = []
        graph = region_gate(twice, [randn(8, 8)])._draws.graph
        gate = region.RegionGate(graph, [randn(8, 8)], lambda x: runs.append(x) or [2 * x], 0, None)
        assert judge_with(gate, Plain(twice)) == judge_with(gate, Plain(twice))
        return len(runs)

    kept = runs_of_inductor()
    monkeypatch.setattr(slices, "_CPU_MEMORY", 1600)
    monkeypatch.setattr(slices.Meter, "share", lambda *_: 1.0)
    assert runs_of_inductor() == 2 * kept


def test_the_cost_of_float64_counts_products_and_the_largest_tensor():
    x, heads = randn(8, 16), randn(1, 4, 8, 16)
    with slices.Meter([x]) as meter:
        F.linear(x, randn(128, 16), randn(128))
        F.scaled_dot_product_attention(heads, heads[:, :2], heads[:, :2], enable_gqa=True)
    assert (meter.flops, meter.largest) == (2 * 8 * 16 * 128 + 4 * 4 * 8 * 8 * 16, 128 * 16)


class TestSlices:
    @pytest.fixture(autouse=True)
    def little_time(self, monkeypatch):
        monkeypatch.setattr(region, "_RUN_SECONDS", 1e-5)

    def test_independent_rows_are_checked_in_slices_through_reshapes(self):
        x, w, b = layer(256, 32, 24)(0)
        result = judge(F.linear, split_linear, [x.view(64, 4, 32), w, b], 2)
        assert (result.status, result.sliced, result.blind) == ("passed", True, False)

    @pytest.mark.parametrize(
        "name",
        [
            "an unchecked scale for input 0 of a linear layer",
            "an unchecked scale for input 1 of a linear layer",
            "a probability for NaN",
            "+inf that wins over -inf",
            "NaN for a term of -inf",
        ],
    )
    def test_huge_values_and_infinities_lie_in_the_slices(self, name, monkeypatch):
        monkeypatch.setattr(region, "_RUN_SECONDS", 1e-6)
        result = WRONG[name].judge(0)
        assert (result.sliced, result.status, result.draws[-1].name) == (True, "failed", WRONG[name].fails_at)

    def test_what_a_mask_hides_is_excused_in_the_slices(self):
        case = CORRECT["attention that reads nothing hidden"]
        result = judge(case.region, case.candidate, [randn(8, 1, 32, 16, seed=seed) for seed in range(3)])
        assert (result.sliced, result.detail) == (True, "")

    def test_a_weight_that_is_repeated_for_each_row_follows_the_slices(self):
        def product(w, x):
            return torch.bmm(w.expand(32, 8, 8), x)

        assert judge(lambda x, w: product(w, x), lambda x, w: w @ x, [randn(32, 8, 16), randn(8, 8)], 1).sliced

    @pytest.mark.parametrize(("memory", "sliced"), [(2**30, False), (2**19, True)])
    @pytest.mark.parametrize(
        ("norm", "shape"),
        [
            (lambda x: F.group_norm(x, 2), (32, 8, 6, 6)),
            (lambda x: torch.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)[0], (1, 256, 6, 6)),
        ],
    )
    def test_a_group_or_instance_norm_is_sliced_only_for_want_of_memory(self, monkeypatch, norm, shape, memory, sliced):
        monkeypatch.setattr(slices, "_CPU_MEMORY", memory)
        result = judge(norm, norm, [randn(*shape)])
        assert (result.status, result.sliced) == ("passed", sliced)
        dropped = judge(norm, lambda x: norm(x).nan_to_num(), [randn(*shape)])
        assert dropped.sliced == sliced and "planted NaN" in dropped.detail

    def test_a_group_norm_with_weights_follows_the_slices(self, monkeypatch):
        def norm(x, weight):
            return F.group_norm(x, 2, weight)

        monkeypatch.setattr(slices, "_CPU_MEMORY", 2**19)
        result = judge(norm, norm, [randn(32, 8, 6, 6), randn(8)], 1)
        assert (result.status, result.sliced) == ("passed", True)

    @pytest.mark.parametrize("shape", [(1, 64, 6, 6), (64, 6, 6)])
    def test_a_batch_norm_is_not_sliced_by_channel_though_its_weights_are_all_alike(self, monkeypatch, shape):
        def norm(x, weight, bias, mean, variance):
            return F.batch_norm(x.view(1, 64, 6, 6), mean, variance, weight, bias)

        def without_bias(x, weight, bias, mean, variance):
            return norm(x, weight, None, mean, variance)

        monkeypatch.setattr(slices, "_CPU_MEMORY", 2**17)
        inputs = [randn(*shape), torch.ones(64), torch.zeros(64), torch.zeros(64), torch.ones(64)]
        assert "redrawn weights" in judge(norm, without_bias, inputs, 4).detail
        result = judge(norm, norm, inputs, 4)
        assert (result.status, result.sliced) == ("passed", False)

    def test_only_the_left_operand_of_a_square_product_is_sliced(self):
        result = judge(torch.mm, torch.mm, [randn(64, 64), rand(64, 64)])
        assert (result.status, result.sliced) == ("passed", True)

    @pytest.mark.parametrize(("row", "factor"), [(63, 1.0001), (0, 1.0001), (29, 1.5), (29, math.nan)])
    def test_the_last_slice_is_always_checked_and_the_rest_coarsely(self, row, factor):
        scale = torch.ones(64, 1).index_fill(0, torch.tensor(row), factor)
        assert region_gate(twice, [randn(64, 64)]).screen(Plain(lambda x: 2 * x * scale)) is not None

    @pytest.mark.parametrize(
        "joined",
        [lambda x: x - x.mean(0) / 1000, lambda x: x / x.amax(), lambda x: x.cumsum(0), torch.triu, lambda x: x.sum(0)],
    )
    def test_rows_that_depend_on_others_or_on_their_place_are_not_sliced(self, joined):
        result = judge(joined, joined, [rand(64, 64)])
        assert (result.status, result.sliced) == ("passed", False)


def test_the_dry_run_has_guard_bands_so_that_a_stray_write_spoils_no_later_candidate():
    x = randn(100)
    region = trace_function(twice, [x], 0)
    check_static(LoadedReplacement(DOUBLE), region, [x])
    with pytest.raises(ReplacementError, match=r"dry run wrote past the end of a tensor of shape \(100,\)"):
        check_static(LoadedReplacement(DOUBLE.replace("other=0), mask=at < n)", "other=0))")), region, [x])


SOFTMAX = """
import triton
import triton.language as tl


@triton.jit
def softmax(x, y):
    at = tl.program_id(0) * 16 + tl.arange(0, 16)
    row = tl.load(x + at)
    shifted = row - tl.max(row, 0)
    powers = tl.exp(shifted - tl.max(shifted, 0))
    tl.store(y + at, powers / tl.sum(powers, 0))


def run(x):
    y = x.new_empty(x.shape)
    softmax[(x.shape[0],)](x, y)
    return y
"""


def test_an_interpreted_kernel_gives_no_warning_on_nans_and_infinities(recwarn):
    replacement = LoadedReplacement(SOFTMAX)
    gate = region_gate(lambda x: x.softmax(-1), [randn(8, 16)])
    assert gate.judge(replacement, lambda x: replacement.run([x], ())).status == "passed"
    assert replacement.run([torch.full((1, 16), math.nan)], ())[0].isnan().all()
    assert [str(x.message) for x in recwarn if issubclass(x.category, RuntimeWarning)] == []
