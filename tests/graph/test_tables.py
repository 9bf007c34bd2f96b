import pytest
import torch
import torch.nn.functional as F
from graphs import SIDE, graph_of, numbers

from kopt.graph.fingerprint import fingerprint
from kopt.graph.printing import op_names
from kopt.graph.regions import Cutter, extract
from kopt.graph.trace import trace_function
from kopt.rules import propose
from tests.proposals import environment


def band(size, width):
    at = torch.arange(size)
    return (at[:, None] - at).abs() <= width


def ops_with(graph, name):
    """For each op of this name, the ops of its region."""
    return [op_names(graph, Cutter(graph).cut([i]).nodes) for i in numbers(graph, name)]


def test_a_mask_for_all_layers_is_an_input_and_each_layers_conversion_of_it_is_a_member():
    def layers(x):
        mask = band(SIDE, 1)
        for _ in range(2):
            x = x @ torch.where(mask, 0.0, -1.0)
        return x

    graph = graph_of(layers)
    sites = [Cutter(graph).cut([i]) for i in numbers(graph, "mm")]
    assert all(set(op_names(graph, site.nodes)) == {"scalar_tensor", "where", "mm"} for site in sites)
    assert all(numbers(graph, "le")[0] in site.inputs for site in sites)
    assert [node.kind for node in extract(graph, sites[0]).nodes[:2]] == ["data", "data"]


def test_a_rotary_table_is_an_input_though_it_reads_a_weight():
    def layers(x, w):
        table = (torch.arange(SIDE)[:, None] * w[0]).cos()
        return x @ table @ table

    assert ops_with(graph_of(layers, weights=1), "mm") == [("mm",)] * 2


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: x @ band(SIDE, 1).float(),
        lambda x, w: x @ (masked := w * band(SIDE, 1)) @ masked,
        lambda x, w: x @ w[0][at := (torch.arange(SIDE)[:, None] - torch.arange(SIDE)).abs()] @ w[1][at],
    ],
    ids=["one reader", "a masked weight", "a bias for each layer"],
)
def test_a_table_joins_its_only_reader_and_a_weights_own_transform(fn):
    assert all("arange" in ops for ops in ops_with(graph_of(fn, weights=1), "mm"))


@pytest.mark.parametrize(("frozen", "reads_weight"), [(True, True), (False, False), (False, True)])
def test_attention_keeps_a_shared_mask_where_prepare_can(frozen, reads_weight):
    def proposals(width):
        def layers(x, w):
            mask = torch.where(band(128, width), w if reads_weight else 0.0, float("-inf"))
            for _ in range(2):
                x = F.scaled_dot_product_attention(x, x, x, mask)
            return x

        graph = trace_function(layers, [torch.ones(2, 2, 128, 16), torch.ones(())], 1)
        found = propose(graph, environment("sm_90", frozen=frozen), only=["flash_attention"])
        return [(fingerprint(extract(graph, one.site)), one.source) for one in found]

    (first, second), (wider, _), kept = proposals(8), proposals(9), frozen or not reads_weight
    assert first == second
    assert ("spans = spans_of_" in first[1].partition("def prepare")[2].partition("def run")[0]) == kept
    assert (first[0] != wider[0]) == kept  # so that what is kept for one mask never serves another
