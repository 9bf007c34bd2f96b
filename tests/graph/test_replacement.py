import pytest
import torch
from torch.testing import assert_close

from kopt.errors import ReplacementError
from kopt.graph.convert import tensor_type
from kopt.graph.cross_compile import cross_compile
from kopt.graph.replacement import LoadedReplacement

X = torch.arange(32.0).view(4, 8)
HEAD = "import torch\nimport triton\nimport triton.language as tl\n"
SCALE = """
@triton.jit
def times(value, factor):
    return value * factor

{decorator}
@triton.jit
def scale(x, y, n, FACTOR: tl.constexpr):
    at = tl.program_id(0) * 16 + tl.arange(0, 16)
    tl.store(y + at, times(tl.load(x + at, mask=at < n), FACTOR), mask=at < n)

def run(x):
    y = torch.empty_like(x)
    scale[lambda meta: (triton.cdiv(meta["n"], 16),)](x, y, x.numel(){arguments})
    return y
"""
TUNED = "@triton.autotune([triton.Config({'FACTOR': 2}), triton.Config({'FACTOR': 3}, num_warps=2)], key=['n']%s)"
DESCRIBED = """
from triton.tools.tensor_descriptor import TensorDescriptor

@triton.jit
def double(x, y):
    y.store([0, 0], x.load([0, 0]) * 2)

def run(x):
    y = torch.empty_like(x)
    double[(1,)]({first}, TensorDescriptor.from_tensor(y, [4, 8]))
    return y
"""


def scaling(decorator="", arguments="", **settings):
    return LoadedReplacement(HEAD + SCALE.format(decorator=decorator, arguments=arguments), **settings)


def traced(replacement, *outputs):
    return replacement.trace([tensor_type(X)], [tensor_type(output) for output in outputs or [X]])


def assert_gives(replacement, expected):
    assert_close(replacement.run([X], ()), (expected,))
    assert_close(traced(replacement)(X), (expected,))


def test_the_first_config_is_the_default():
    source = "CONFIGS = [{'K': 2}, {'K': 3}]\ndef run(x, *, K):\n    return x * K"
    assert LoadedReplacement(source).configs == [{"K": 2}, {"K": 3}]
    assert_gives(LoadedReplacement(source), X * 2)
    assert_gives(LoadedReplacement(source, {"K": 3}), X * 3)


def test_a_kernel_calls_its_helpers():
    assert_gives(scaling(arguments=", 5"), X * 5)


def test_autotune_is_frozen_to_one_config():
    assert (scaling(TUNED % "").choices, scaling(TUNED % "").autotune) == ({"scale": 2}, {"scale": 0})
    assert_gives(scaling(TUNED % ""), X * 2)
    second = scaling(TUNED % "", autotune={"scale": 1})
    assert_gives(second, X * 3)
    assert [kernel.metadata.num_warps for kernel in cross_compile(second, [X], [])] == [2]


def test_heuristics_are_applied():
    assert_gives(scaling("@triton.heuristics({'FACTOR': lambda args: args['n'] // 8})"), X * 4)


def test_a_scalar_comparison_can_be_part_of_a_mask():
    source = SCALE.format(decorator="", arguments=", 2").replace("at < n", "(at < n) & (tl.program_id(0) >= 0)")
    assert_gives(LoadedReplacement(HEAD + source), X * 2)


def test_descriptors_are_passed():
    assert_gives(LoadedReplacement(HEAD + DESCRIBED.format(first="TensorDescriptor.from_tensor(x, [4, 8])")), X * 2)


def test_weights_pass_through_prepare_if_there_is_one():
    run = "def run(x, w):\n    return x + w\n"
    assert_close(LoadedReplacement(run).prepare([X]), (X,))
    assert_close(LoadedReplacement(run + "def prepare(w):\n    return w.sum(0)").prepare([X]), (X.sum(0),))


def test_the_callers_autocast_does_not_reach_a_replacement():
    replacement = LoadedReplacement("def run(x):\n    return x @ x.T @ x")
    expected = X @ X.T @ X
    with torch.autocast("cpu", torch.bfloat16):
        found, module = replacement.run([X], ()), traced(replacement)
    assert_close((found, module(X)), ((expected,), (expected,)))


@pytest.mark.parametrize("like", [torch.empty(8, 4).T, torch.empty(4, 16)[:, :8], torch.empty(8).expand(4, 8)])
def test_an_output_gets_the_regions_strides(like):
    (found,) = traced(LoadedReplacement("def run(x):\n    return x * 0 + x[0]"), like)(X)
    assert found.stride() == like.stride() and torch.equal(found, X[0].expand(4, 8))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return x.add_(1) * 2", "writes to one of its inputs"),
        ("return x.view(4, 8)", "returns an input or a view"),
        ("return x + 1, x + 2", "returns 2 tensors, and the region has 1"),
        ("return x.sum(0)", r"Output 0 is float32\[8\].*float32\[4, 8\]"),
        ("return x.double()", "Output 0 is float64"),
        ("return 3", "`run` returned a int"),
    ],
)
def test_a_run_that_breaks_the_contract_is_refused(body, message):
    with pytest.raises(ReplacementError, match=message):
        traced(LoadedReplacement(f"def run(x):\n    {body}"))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: LoadedReplacement("CONFIGS = [{'K': [1]}]\ndef run(x, *, K):\n    return x + 1"), "CONFIGS must be"),
        (lambda: scaling(), "does not fit its parameters: missing a required argument: 'FACTOR'"),
        (lambda: scaling(arguments=", 2, maxnreg=64"), "only launch options"),
        (lambda: scaling(TUNED % ", reset_to_zero=['y']"), "hooks never run"),
        (
            lambda: LoadedReplacement(HEAD + DESCRIBED.format(first="TensorDescriptor(x, [2, 8], [8, 1], [4, 8])")),
            "from_tensor",
        ),
    ],
)
def test_what_serving_would_drop_is_refused(make, message):
    with pytest.raises(ReplacementError, match=message):
        traced(make())
