import random

import pytest
import torch
from graphs import graph_of, numbers, random_function, squares
from torch.testing import assert_close

from kopt._torch.serving import inductor, tracing
from kopt._torch.serving.tensors import storage_id
from kopt.graph.convert import from_module
from kopt.graph.printing import as_replacement
from kopt.graph.rebuild import to_module
from kopt.graph.regions import Cutter, extract
from kopt.graph.replacement import LoadedReplacement
from kopt.graph.stitch import Patch, stitch
from kopt.graph.trace import AtenGraph
from kopt.runtime.prepared import WeightStore
from kopt.runtime.stitching import PlacedReplacement, compile_stitched


@pytest.fixture(autouse=True)
def without_code_generation(monkeypatch):
    monkeypatch.setattr(inductor, "compile_graph", lambda module, inputs, config: module.forward)


def source_of(fn, inputs, weights=0):
    module = tracing.trace_ops(fn, inputs)
    module.graph.eliminate_dead_code()
    graph, origins = from_module(module, range(len(inputs) - weights, len(inputs)))
    return AtenGraph(module, graph, origins, inputs, inputs, ())


def stitched(source, sites, text=None):
    """Loading a replacement applies the allow-list."""
    replacements = [LoadedReplacement(text or as_replacement(extract(source.graph, site))) for site in sites]
    placed = [
        PlacedReplacement(replacement, site.inputs, site.outputs)
        for replacement, site in zip(replacements, sites, strict=True)
    ]
    return compile_stitched(source, placed, WeightStore(), {})


def sharing(tensors):
    storages = [storage_id(tensor) for tensor in tensors]
    return [storages.index(storage) for storage in storages]


@pytest.mark.parametrize("seed", range(30))
def test_any_regions_replaced_by_their_own_ops_change_nothing(seed):
    fn, inputs, rng = random_function(seed), squares(3, seed), random.Random(seed)
    source = source_of(fn, inputs, weights=1)
    cutter, sites = Cutter(source.graph), []
    for _ in range(20):
        start = rng.randrange(len(source.graph.nodes))
        site = cutter.cut(i for i in range(start, min(start + 8, len(source.graph.nodes))) if rng.random() < 0.6)
        if site and cutter.compatible([*sites, site]):
            sites.append(site)
    assert sites
    found, expected = stitched(source, sites)(*inputs), fn(*inputs)
    assert_close(found, expected, rtol=0, atol=0, check_stride=True)
    assert sharing([*inputs, *found]) == sharing([*inputs, *expected])


def test_what_a_patch_makes_dead_is_left_out_and_a_write_is_not():
    def fn(x, cache):
        y = x.sin().cos()
        cache.copy_(y)
        return (y + 1,)

    x, cache = inputs = squares(2)
    source = source_of(fn, inputs)
    site = Cutter(source.graph).cut(numbers(source.graph, "sin", "cos"))
    run = stitched(source, [site], "def run(x):\n    return x * 2")
    assert torch.equal(run(x, cache)[0], x * 2 + 1) and torch.equal(cache, x * 2)
    assert "sin" not in run.__self__.code


@pytest.mark.parametrize(
    ("fn", "text"),
    [
        (lambda x: ((y := x.sin()), y.T), "def run(x):\n    return x.sin(), x.sin().T"),
        (lambda x: (x.sin(), x.sin()), "def run(x):\n    y = x.sin()\n    return y, y"),
        (lambda x: ((y := x.sin()), y.clone().T), "def run(x):\n    y = x.sin()\n    return y, y.T"),
    ],
)
def test_outputs_share_memory_where_the_models_do(fn, text):
    inputs = squares(1)
    source = source_of(fn, inputs)
    found = stitched(source, [Cutter(source.graph).cut(range(len(source.graph.nodes)))], text)(*inputs)
    assert_close(found, fn(*inputs))
    assert sharing(found) == sharing(fn(*inputs))


def test_patches_in_a_cycle_are_refused():
    module = to_module(graph_of(lambda x: x.sin().cos()))
    _, first, second, _ = module.graph.nodes
    with pytest.raises(ValueError, match="cycle"):
        stitch(module, [Patch(module, [second], [first], 0), Patch(module, [first], [second], 0)])
