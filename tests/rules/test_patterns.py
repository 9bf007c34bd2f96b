import pytest
import torch
from proposals import H100

from kopt.graph.trace import trace_function
from kopt.rules.matching import RuleGraph
from kopt.rules.patterns import Either, Number, Op, Value, Weight

RELU = Op("relu", Value("x"))


def graph_of(fn):
    """Node 0 is data, and node 1 a weight."""
    return RuleGraph(trace_function(fn, [torch.ones(2, 3), torch.ones(2, 3)], 1), H100)


def test_a_match_holds_what_its_names_stand_for_and_its_ops():
    (match,) = Op("mul", RELU, Number("scale")).find(graph_of(lambda x, w: x.relu() * 3 + w))
    assert (match["x"], match["scale"], match["absent"], match.nodes, match.root) == (0, 3, None, (2, 3), 3)


@pytest.mark.parametrize(
    ("pattern", "matched", "unmatched"),
    [
        (Op("mul", Value("x"), Value("x")), lambda x, w: x * x, lambda x, w: x * w),
        (Op("mul", Value(), Weight()), lambda x, w: x * w.exp(), lambda x, w: w * x),
        (Op("mul", Value(), Weight(), commutative=True), lambda x, w: w * x, lambda x, w: x * x),
        (Op("add", keywords={}), lambda x, w: x + w, lambda x, w: x.add(w, alpha=2)),
        (Op("mul", Value(), Either(2, 3)), lambda x, w: x * 3, lambda x, w: x * 4),
        (Op("exp", Op("relu", private=True)), lambda x, w: x.relu().exp(), lambda x, w: (y := x.relu()).exp() + y),
        (RELU, lambda x, w: x.relu() + w, lambda x, w: x + w.relu()),
    ],
    ids=["a name twice", "a weight", "either order", "options", "choices", "another user", "no data"],
)
def test_what_matches(pattern, matched, unmatched):
    assert [len(list(pattern.find(graph_of(fn)))) for fn in (matched, unmatched)] == [1, 0]


def test_a_match_after_a_node_must_be_all_that_reads_it():
    assert Op("exp", RELU).after(graph_of(lambda x, w: x.relu().exp()), 0).nodes == (2, 3)
    assert Op("exp", RELU).after(graph_of(lambda x, w: x.relu().exp() + x), 0) is None
