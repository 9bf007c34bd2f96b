import math

import pytest
import torch
from stand_ins import randn

from kopt.gates.numerics import yardstick
from kopt.gates.numerics.measure import measure, where
from kopt.gates.numerics.yardstick import Yardstick

ROUNDING = 2.0**-24


def reference(exact, dtype=torch.float32, **sources):
    return Yardstick(exact, sources.get("eager", exact.to(dtype)), sources.get("compiled", exact.to(dtype))).finish()


def ones(*shape):
    return torch.ones(shape, dtype=torch.float64)


def off(exact, at, roundings):
    output = exact.clone()
    output[at] *= 1 + roundings * ROUNDING
    return output.float()


def test_the_maximum_norm_allows_ten_yardsticks():
    exact = ones(4, 64)
    assert measure(reference(exact), off(exact, (0, 0), 10)).fault is None
    assert "maximum norm" in measure(reference(exact), off(exact, (0, 0), 12)).fault
    assert measure(reference(exact), off(exact, (0, 0), 12)).cause == "imprecise"


def test_the_yardstick_is_the_largest_of_its_sources():
    exact = ones(4, 64)
    for source in ("eager", "compiled"):
        assert measure(reference(exact, **{source: off(exact, 0, 8)}), off(exact, (0, 0), 16)).rho == 2


@pytest.mark.parametrize("sorted_rows", [2**22, 16])
def test_a_large_row_does_not_excuse_small_ones(sorted_rows, monkeypatch):
    monkeypatch.setattr(yardstick, "_SORTED_ROWS", sorted_rows)
    exact = ones(50, 16)
    exact[0] = 2.0**20
    assert measure(reference(exact), off(exact, (20, 3), 20)).fault is None
    assert "rows [20] of 50 and columns [3] of 16" in measure(reference(exact), off(exact, (20, 3), 22)).fault
    assert measure(reference(exact), off(exact, (20, 3), 22)).cause == "near_miss"


def test_the_rms_rule_needs_256_values_and_even_rows():
    assert "RMS" in measure(reference(ones(256)), off(ones(256), ..., 6)).fault
    assert measure(reference(ones(256)), off(ones(256), ..., 4)).fault is None
    assert measure(reference(ones(255)), off(ones(255), ..., 6)).fault is None
    assert measure(reference(ones(256)), off(ones(256), ..., 16), uneven=True).fault is None


def test_a_value_that_rounds_to_infinity_may_be_one_though_eager_fell_short():
    exact = ones(4) * torch.tensor([1, 2, 65000, 65530])
    found = reference(exact, eager=exact.clamp(max=65504).half(), compiled=exact.clamp(max=65504).half())
    assert measure(found, exact.half()).fault is None
    assert "infinite where the reference is finite" in measure(found, (exact * 1.01).half()).fault


def test_the_rms_rule_is_tighter_for_16_bits():
    verdict = measure(reference(ones(256), torch.bfloat16), (ones(256) + 2**-7).bfloat16())
    assert verdict.rms_ratio == 2 and "at most 1.5" in verdict.fault


def test_an_exact_zero_gets_the_median_yardstick():
    exact = ones(3, 64)
    exact[0] = 0
    output = exact.float()
    output[0, 0] = 5 * ROUNDING
    assert measure(reference(exact), output).group_rho == 5


def test_finiteness_is_judged_only_where_the_three_agree():
    exact = torch.tensor([1.0, 1e39, math.nan, -math.inf], dtype=torch.float64)

    def fault(*values):
        return measure(reference(exact), torch.tensor(values)).fault

    assert fault(1, 7, math.nan, -math.inf) is None and fault(1, math.nan, math.nan, -math.inf) is None
    assert "is infinite where the reference is NaN" in fault(1, 7, math.inf, -math.inf)
    assert "is NaN or infinite" in fault(math.inf, 7, math.nan, -math.inf)
    assert "is finite" in fault(1, 7, 0, -math.inf)
    assert "not the infinity" in fault(1, 7, math.nan, math.nan)


@pytest.mark.parametrize(("exact", "eager"), [(math.nan, math.inf), (math.inf, math.nan), (math.inf, -math.inf)])
def test_nan_and_infinities_stand_for_each_other_where_the_three_differ(exact, eager):
    found = reference(torch.tensor([1, exact], dtype=torch.float64), eager=torch.tensor([1, eager]))
    faults = [measure(found, torch.tensor([1, value])).fault for value in (math.nan, math.inf, -math.inf, 0.0)]
    assert faults[:3] == [None] * 3 and "is finite" in faults[3]


def test_ratios_are_finite_however_wrong_the_output():
    verdict = measure(reference(0 * ones(256)), randn(256) * 1e37)
    assert all(map(math.isfinite, (verdict.rho, verdict.group_rho, verdict.rms_ratio)))


@pytest.mark.parametrize(
    ("at", "words"),
    [
        ((..., slice(17, None)), "48 of 320 values: only the last 3 of 20 columns"),
        (
            (1, slice(None), slice(1, None, 2)),
            "only the last 1 of 2 indices of dimension 0 and columns 1 to 19 of 20 in",
        ),
        ((..., slice(2, 6), slice(None)), "only rows 2 to 5 of 8"),
        (..., "every value"),
    ],
)
def test_a_failure_names_its_pattern(at, words):
    wrong = torch.zeros(2, 8, 20, dtype=torch.bool)
    wrong[at] = True
    assert words in where(wrong)
