"""The float64 reference of `_grouped_mm`."""

import pytest
import torch

from kopt.gates.harness.region_runs import RegionRuns
from kopt.graph.trace import trace_function


@pytest.mark.parametrize(
    ("left", "right", "ends"),
    [
        ((24, 16), (3, 16, 8), [8, 8, 24]),
        ((3, 8, 16), (16, 24), [8, 8, 24]),
        ((8, 24), (24, 16), [8, 16, 24]),
        ((3, 8, 16), (3, 16, 8), None),
    ],
)
def test_it_is_the_product_without_rounding(left, right, ends):
    source = torch.Generator().manual_seed(0)
    # Their sums of products are exact in float32, and not in bfloat16.
    inputs = [torch.randint(-99, 99, shape, generator=source).bfloat16() for shape in (left, right)]
    inputs += [torch.tensor(ends, dtype=torch.int32)] if ends else []
    (exact,) = RegionRuns(trace_function(torch._grouped_mm, inputs), None).exact(inputs)
    assert exact.dtype == torch.float64
    assert exact.equal(torch._grouped_mm(inputs[0].float(), inputs[1].float(), *inputs[2:]).double())
