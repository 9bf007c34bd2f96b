"""Rules' kernels for a whole range of sizes."""

import pytest
import torch
import torch.nn.functional as F
from proposals import H100, across
from torch import nn
from torch.export import Dim

from kopt import Spec
from kopt.capture.model import CapturedModel
from kopt.capture.schema import Settings
from kopt.gates.static import gate_open_sizes
from kopt.graph.replacement import LoadedReplacement


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.up = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        heads = self.project(x).unflatten(-1, (2, 8)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return self.up(mixed.transpose(1, 2).flatten(2)).relu()


@pytest.mark.parametrize(
    ("dtype", "rules"),
    [(torch.float16, {"fused_matmul", "library_activation"}), (torch.float32, {"split_matmul"})],
)
def test_a_transformer_layers_kernels_assume_nothing_of_its_batch_and_length(dtype, rules):
    shapes = [{0: Dim("batch", min=2, max=8), 1: Dim("length", min=16, max=48)}]
    spec = Spec(Layer().to(dtype).eval(), (torch.ones(3, 20, 16, dtype=dtype),), dynamic_shapes=shapes)
    captured = CapturedModel(spec, Settings({}, 0, None, None))
    (call,) = captured.trace().calls
    proposals = list(across(call, H100))
    assert {proposal.rule for proposal in proposals} == {"flash_attention", *rules}
    for proposal in proposals:
        result = gate_open_sizes(
            captured, 0, proposal.source, (LoadedReplacement(proposal.source).config, {}), [proposal.site]
        )
        assert result.status == "passed", result.detail


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(16, 24)

    def forward(self, x, padding):
        mixed = (x @ x.mT).masked_fill(padding[:, None], -1e4).softmax(-1) @ x
        return self.head(mixed).mean(1)


def test_skipping_hidden_keys_and_summing_tokens_assume_nothing_of_the_batch_and_length():
    sizes = {0: Dim("batch", min=2, max=16), 1: Dim("length", min=16, max=700)}
    inputs = torch.ones(3, 20, 16), torch.ones(3, 20, dtype=torch.bool)
    captured = CapturedModel(Spec(Padded().eval(), inputs, dynamic_shapes=[sizes, sizes]), Settings({}, 0, None, None))
    (call,) = captured.trace().calls
    found = {proposal.rule: proposal for proposal in across(call, H100)}
    assert LoadedReplacement(found["flash_attention"].source).config["SKIP"]
    for proposal in (found["flash_attention"], found["reduce_first"]):
        result = gate_open_sizes(
            captured, 0, proposal.source, (LoadedReplacement(proposal.source).config, {}), [proposal.site]
        )
        assert result.status == "passed", result.detail
