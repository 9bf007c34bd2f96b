import random

import pytest
import torch
from proposals import Case, assert_gated, scattered
from torch.nn import functional as F


def position_bias(x, w):
    """As in Swin V2: a small network fills a table, which is then indexed."""
    places = torch.arange(x.shape[-1], device=x.device)
    return x + (w.relu() @ w.T).flatten()[places[:, None] + places].sigmoid()


def banded_attention(x, w):
    places = torch.arange(x.shape[-2], device=x.device)
    return F.scaled_dot_product_attention(x, x, x, (places[:, None] - places).abs().to(x.dtype))


FORMS = {
    "cast": (lambda x, w: F.linear(x, w.half().to(x.dtype), w[:, 0]), [(9, 7), (5, 7)]),
    "weight norm": (lambda x, w: F.conv2d(x, torch._weight_norm(w, w[:, :1, :1, :1])), [(2, 3, 9, 7), (5, 3, 3, 3)]),
    "transposed copy": (lambda x, w: x @ w.permute(2, 1, 0).reshape(-1, 3), [(9, 35), (3, 5, 7)]),
    "position bias": (position_bias, [(3, 7, 7), (5, 4)]),
    "mask": (banded_attention, [(2, 3, 9, 8), (1,)]),
}


@pytest.mark.parametrize("name", FORMS)
def test_run_does_only_what_depends_on_data(name):
    (fn, shapes), rng = FORMS[name], random.Random(0)
    x, w = (scattered(rng, *shape, dtype=torch.float64) for shape in shapes)
    made = Case("prepare_weights", fn, [x.contiguous(), w], 1)
    replacement = made.replacement()
    torch.testing.assert_close(replacement.run(made.data, replacement.prepare(made.weights))[0], made.exact())
    calls = made.proposal.source.partition("def run")[2]
    assert len({node.op for node in made.region.nodes if node.kind != "view" and f"{node.op}(" in calls}) == 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_passes_the_gates(device):
    rng = random.Random(0)
    x, w = scattered(rng, 32, 256, dtype=torch.bfloat16), scattered(rng, 64, 256)
    assert_gated(
        "prepare_weights", lambda x, w: F.linear(x, w.bfloat16()), [x.to(device), w.to(device)], 1, frozen=True
    )


def test_equal_layers_share_a_source_and_only_a_few_kinds_are_tried():
    def layers(x, w):
        return [x[:rows] @ (w * 2) for rows in [*range(2, 14), 13, 13]]

    made = Case("prepare_weights", layers, [torch.ones(20, 6), torch.ones(6, 6)], 1)
    rows = [made.graph.tensor(proposal.site.outputs[0]).shape[0] for proposal in made.proposals]
    assert (len(set(rows)), rows.count(13)) == (8, 3)


@pytest.mark.parametrize("fn", [F.linear, lambda x, w: x * (w + 1).rsqrt(), lambda x, w: x @ (w * x)])
def test_declines_views_and_what_inductor_fuses(fn):
    assert not Case("prepare_weights", fn, [torch.ones(6, 6), torch.ones(6, 6)], 1).proposals
