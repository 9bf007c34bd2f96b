import msgspec
import pytest
import torch
from graphs import graph_of, numbers, random_function, squares
from stitching import trace_of
from torch import nn
from torch.testing import assert_close

from kopt.graph.fingerprint import fingerprint
from kopt.graph.ir import Graph
from kopt.graph.rebuild import to_module
from kopt.graph.trace import trace_function


@pytest.mark.parametrize("seed", range(10))
def test_a_graph_survives_json_and_a_module(seed):
    fn, inputs = random_function(seed), squares(3, seed)
    graph = trace_function(fn, inputs, weights=1)
    decoded = msgspec.json.decode(msgspec.json.encode(graph), type=Graph)
    assert fingerprint(decoded) == fingerprint(graph)
    assert_close(to_module(decoded)(*inputs), fn(*inputs), rtol=0, atol=0)
    assert fingerprint(trace_function(to_module(decoded), inputs, weights=1)) == fingerprint(graph)


def test_a_copy_gets_a_number_only_if_it_changes_the_layout():
    assert not numbers(graph_of(lambda x: x.clone().detach().sin()), "clone", "detach", "alias")
    assert len(numbers(graph_of(lambda x: x.T.contiguous().sin()), "clone")) == 1


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2))
        self.register_buffer("table", torch.ones(3))
        self.register_buffer("cache", torch.ones(4))

    def forward(self, x):
        self.cache.add_(x.sum())
        return self.weight.sum() + self.table.sum() + torch.rand(())


def test_a_weight_is_owned_and_not_written_and_writes_and_draws_are_fixed():
    graph = trace_of(Cached().eval(), (torch.ones(5),)).calls[0].graphs[0].graph
    kinds = {graph.tensor(i).numel: graph.nodes[i].kind for i in graph.inputs}
    assert kinds == {2: "weight", 3: "weight", 4: "data", 5: "data"}
    assert {node.name for node in graph.nodes if node.kind == "fixed"} == {"rand", "copy_"}
