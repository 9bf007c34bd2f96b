"""Finding the stretches of a graph that repeat."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

from kopt.graph.blocks import find_blocks, is_heavy, with_neighbours
from kopt.graph.trace import trace_function


def layer(x, weight):
    normed = F.layer_norm(x, x.shape[-1:])
    query, key, value = (torch.tanh(normed @ weight) for _ in range(3))
    return x + (query @ key.T).softmax(-1) @ value


def traced(steps):
    """Each step takes the last result and a weight of its own."""

    def model(x, *weights):
        for step, weight in zip(steps, weights, strict=True):
            x = step(x, weight)
        return x

    return trace_function(model, [torch.empty(4, 8), *(torch.empty(8, 8) for _ in steps)], weights=len(steps))


def names(graph, span):
    return [graph.nodes[i].name for i in span]


def head(x, weight):
    return (x @ weight).cumsum(0)


@pytest.mark.parametrize("layers", [2, 5])
def test_equal_layers_are_one_block_that_ends_at_the_residual(layers):
    graph = traced([head, *[layer] * layers, lambda x, weight: x @ weight.T])
    blocks = find_blocks(graph)
    assert [len(block.sites) for block in blocks] == [1, layers, 1]
    assert names(graph, blocks[1].spans[0])[0] == "native_layer_norm" and names(graph, blocks[1].spans[0])[-1] == "add"


def test_parallel_branches_are_no_repeats():
    def branches(x, weight):
        return torch.stack([(x @ weight).tanh() @ weight for _ in range(3)]).sum(0)

    assert [len(block.sites) for block in find_blocks(traced([branches]))] == [1]


def test_a_long_period_is_divided_again():
    def other(x, weight):
        return layer(x, weight).relu()

    blocks = find_blocks(traced([*[layer] * 4, other] * 3))
    assert sorted(len(block.sites) for block in blocks) == [3, 15]  # the relu, and the layers


def test_a_node_that_must_stay_parts_a_layer():
    def noisy(x, weight):
        return layer(x + torch.rand_like(x), weight)

    graph = traced([noisy] * 3)
    inside = [i for block in find_blocks(graph) for span in block.spans for i in span]
    assert {graph.nodes[i].name for i in range(len(graph.inputs), len(graph.nodes)) if i not in inside} == {"rand_like"}


@pytest.mark.parametrize("seed", range(5))
def test_every_op_is_in_one_block_of_bounded_size(seed):
    kinds = [layer, head, lambda x, weight: (x @ weight) ** 2, lambda x, weight: (x @ weight).exp()]
    graph = traced(random.Random(seed).choices(kinds, k=16))
    spans = sorted((span for block in find_blocks(graph) for span in block.spans), key=lambda span: span.start)
    assert list(itertools.chain(*spans)) == list(range(len(graph.inputs), len(graph.nodes)))
    assert max(sum(is_heavy(graph.nodes[i]) for i in span) for span in spans) <= 16


def test_neighbours_reach_to_the_next_heavy_op():
    graph = traced([head, layer, layer, layer])
    span = find_blocks(graph)[1].spans[1]
    wider = with_neighbours(graph, span)
    assert names(graph, range(wider.start, span.start)) == ["mm", "add"]
    assert names(graph, range(span.stop, wider.stop)) == ["native_layer_norm", "getitem", "mm"]
