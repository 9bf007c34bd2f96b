import torch
from graphs import graph_of, numbers

from kopt.graph.regions import Cutter, extract


def test_a_region_that_a_path_leaves_and_enters_again_is_refused():
    graph = graph_of(lambda x: (y := x.sin()) + y.cos())
    cutter = Cutter(graph)
    assert cutter.cut(numbers(graph, "sin", "add")) is None
    assert cutter.cut(numbers(graph, "sin", "cos", "add")).outputs == graph.outputs


def test_two_convex_regions_that_need_each_other_are_not_compatible():
    def fn(x, y):
        a, b = x.sin(), y.cos()
        return b.exp(), a.tanh()

    graph = graph_of(fn, data=2)
    cutter = Cutter(graph)
    first, second = cutter.cut(numbers(graph, "sin", "exp")), cutter.cut(numbers(graph, "cos", "tanh"))
    assert not cutter.compatible([first, second])
    assert cutter.compatible([first, cutter.cut(numbers(graph, "cos"))])


def test_regions_share_views_and_weight_transforms_but_no_work():
    def fn(x, w):
        flipped, scaled = x.T, w * 2
        return flipped @ scaled, flipped + scaled

    graph = graph_of(fn, weights=1)
    cutter = Cutter(graph)
    product, total = (cutter.cut(numbers(graph, "permute", name)) for name in ("mm", "add"))
    assert set(product.nodes) & set(total.nodes) == set(numbers(graph, "permute", "mul"))
    assert (product.outputs, total.outputs) == (graph.outputs[:1], graph.outputs[1:])
    assert cutter.compatible([product, total])
    assert not cutter.compatible([product, product])


def test_an_op_with_several_results_comes_with_those_that_are_used():
    graph = graph_of(lambda x: (found := x.max(0)).values.sin() + found.indices)
    cutter, picks = Cutter(graph), numbers(graph, "getitem")
    site = cutter.cut(numbers(graph, "max"))
    assert site.outputs == tuple(picks)
    assert cutter.cut(picks[:1]) == site


def test_data_comes_before_weights():
    graph = graph_of(lambda x, w: w @ x.sin(), weights=1)
    region = extract(graph, Cutter(graph).cut(numbers(graph, "mm")))
    assert [node.kind for node in region.nodes] == ["data", "weight", "compute"]
    assert list(region.nodes[-1].reads()) == [1, 0]


def test_random_ops_bare_views_and_work_on_weights_alone_make_no_region():
    graph = graph_of(lambda x, w: x.T + torch.rand_like(x) + w.exp(), weights=1)
    cutter = Cutter(graph)
    for names in (["rand_like", "add"], ["permute"], ["exp"]):
        assert cutter.cut(numbers(graph, *names)) is None


def test_returned_views_may_be_a_regions_outputs_only_if_they_do_not_overlap():
    overlapping = graph_of(lambda x: ((y := x.sin()).T, y[0]))
    assert Cutter(overlapping).cut(range(len(overlapping.nodes))) is None
    halves = graph_of(lambda x: x.sin().split(2))
    assert Cutter(halves).cut(range(len(halves.nodes))).outputs == halves.outputs
