"""The search over a kernel's block sizes, warps and stages."""

import launchers
import pytest
import torch
import triton
from stand_ins import randn
from stitching import trace_of
from torch.testing import assert_close
from torch.torch_version import TorchVersion

from kopt.examples import matmul, softmax
from kopt.graph.cross_compile import cross_compile
from kopt.graph.replacement import LoadedReplacement
from kopt.rules import propose

X = randn(5, 24)
A, B = randn(40, 24).half(), randn(24, 36).half()
NEEDS_BLOCK_POINTERS = pytest.mark.skipif(TorchVersion(triton.__version__) >= "3.9", reason="Triton has removed them")


def proposals(fn, *inputs):
    trace = trace_of(fn, inputs)
    (traced,) = trace.calls[0].graphs
    return {proposal.rule: proposal.source for proposal in propose(traced.graph, trace.target.environment)}


@pytest.mark.parametrize(
    ("fn", "inputs", "expected"),
    [
        (launchers.add, (X, -2 * X), -X),
        (launchers.autotuned, (X,), torch.nn.functional.leaky_relu(X, 0.25)),
        (launchers.unmasked, (randn(3, 32),), -randn(3, 32)),
        (launchers.atomic_total, (X,), X.sum()[None]),
        pytest.param(launchers.flat_grid, (X,), X.T, marks=NEEDS_BLOCK_POINTERS),
        (softmax.softmax, (randn(2, 150),), randn(2, 150).softmax(1)),
        (matmul.matmul, (A, B), (A.float() @ B.float()).half()),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
@pytest.mark.filterwarnings("ignore:tl.make_block_ptr is deprecated")
def test_the_grid_follows_the_block_sizes(fn, inputs, expected):
    source = proposals(fn, *inputs)["block_sizes"]
    blocks = {
        tuple(x for name, x in config.items() if "BLOCK" in name): config
        for config in LoadedReplacement(source).configs
    }
    for config in blocks.values():
        assert_close(LoadedReplacement(source, config).run(inputs, ())[0], expected)


def test_a_block_that_spans_a_row_keeps_its_size():
    found = proposals(launchers.whole_rows, X)
    assert list(found) == ["launch_options"]
    assert {config["num_warps"] for config in LoadedReplacement(found["launch_options"]).configs} == {1, 2, 4, 8, 16}


def test_a_block_without_a_mask_never_outgrows_what_it_divides():
    assert "block_sizes" not in proposals(launchers.unmasked, X)


def test_the_untuned_matmul_gets_tiles_that_use_hoppers_tensor_cores():
    source = proposals(matmul.matmul, A, B)["block_sizes"]
    operands = [torch.empty(x.shape, dtype=x.dtype, device="meta") for x in (A, B)]
    (kernel,) = cross_compile(LoadedReplacement(source), operands, [])
    assert "wgmma" in kernel.asm["ptx"]
