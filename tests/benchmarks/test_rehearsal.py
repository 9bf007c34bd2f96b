"""The rules' kernels through Inductor's GPU path, which a CPU build never takes."""

import pytest
import torch
from proposals import H100
from torch import nn

from benchmarks.rehearsal import full, small
from kopt.spec import Spec, SpecRef

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the builds on a GPU cover this")

PROBLEM = """
import torch

batch_size, in_features, out_features = 1024, 2 * 4096, 8192

def Model():
    return torch.nn.Sequential(torch.nn.Linear(in_features, out_features), torch.nn.AdaptiveAvgPool1d(1))

def get_inputs():
    return [torch.rand(batch_size, in_features)]

def get_init_inputs():
    return []
"""


class Product(nn.Module):
    def forward(self, a, b):
        return a @ b


class Banded(nn.Module):
    def forward(self, x):
        at = torch.arange(x.shape[-2], device=x.device)
        return nn.functional.scaled_dot_product_attention(x, x, x, (at[:, None] - at).abs() < 32)


def rehearsed(model, *inputs):
    (source,) = full.sources_of(Spec(model, inputs))
    return {(one.rule, one.fault) for one in full.rehearse(source, H100)}


def test_a_product_with_descriptors_is_served_as_it_was_tuned():
    with torch.device("meta"):
        model, x = nn.Linear(2048, 2048), torch.empty(1024, 2048)
    assert rehearsed(model, x) == {("split_matmul", "")}


def test_a_kernel_takes_a_stride_that_needs_64_bits():
    a, b = torch.empty(2048, 2**20, device="meta"), torch.empty(2**20, 1, device="meta")
    assert rehearsed(Product(), a, b) == {("split_matmul", "")}


def test_a_mask_that_prepare_makes_for_the_gpu_needs_none_to_compile():
    x = torch.empty(4, 8, 256, 64, dtype=torch.bfloat16, device="meta")
    assert ("flash_attention", "") in rehearsed(Banded(), x)


def test_a_problem_is_shrunk_and_gated(tmp_path):
    (path := tmp_path / "problem.py").write_text(PROBLEM)
    (graph,) = small.graphs_of(SpecRef(str(path)))
    tried = list(small.rehearse(*graph, H100))
    assert "(2, 48, 48)" in path.read_text()
    assert ("reduce_first", "") in {(one.rule, one.fault) for one in tried}
