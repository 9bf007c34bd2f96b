"""torch records no CUDA graph for a step that writes a cache, unless it is told that the cache stays in place."""

import torch
from replaying import GRAPHS, LINEAR, Cache, Net, decode
from stitching import bundle_for
from torch._inductor import compile_fx

import kopt
from kopt._torch.serving import inductor
from kopt._torch.serving.dynamo import compile_isolated
from kopt._torch.serving.marks import with_static_caches
from kopt.capture.model import CapturedModel
from kopt.capture.schema import Settings
from kopt.pipeline.device.model_gates import ModelGates


def step(model, x, cache):
    return decode(model, x, cache)["sum"]


def test_gate_4_gives_its_baseline_the_static_cache_that_the_bundle_gets(monkeypatch):
    def count_marks(module, inputs, config):
        nodes = module.graph.find_nodes(op="placeholder")
        written = [x for x in nodes if "example_value" in x.meta and x.meta["example_value"]._version]
        marks.extend(x.meta["tensor_dict"].get("_dynamo_static_input_type") for x in written)
        return module.forward

    def workload(model):
        model(x, Cache("cpu"))

    model, x, marks = Net("cpu", step), torch.randn(1, 4), []
    bundle = bundle_for(model, workload, source=LINEAR, compile=GRAPHS)
    monkeypatch.setattr(inductor, "compile_graph", count_marks)
    captured = CapturedModel(kopt.Spec(model, workload), Settings(GRAPHS, 0, None))
    assert ModelGates(captured, 0).speed(bundle, None).status == "passed"
    assert marks == ["unguarded"] * 2


def test_layers_that_a_step_only_reads_stay_in_place_with_those_that_it_writes():
    def backend(module, inputs):
        nodes = module.graph.find_nodes(op="placeholder")
        marked.extend(x._dynamo_source.name.partition("].")[2] for x in nodes if x.meta["tensor_dict"])
        return module.forward

    def crossed(model, x, cache, other):
        return step(model, x, cache) + cache.cross.keys.sum() + other.keys.sum()

    cache, marked = Cache("cpu"), []
    cache.cross = Cache("cpu")
    with torch.no_grad():
        compile_isolated(Net("cpu", crossed), with_static_caches(backend))(torch.randn(1, 4), cache, Cache("cpu"))
    assert {name for name in marked if "_parameters" not in name} == {"keys", "position", "cross.keys"}
    assert marked.count("keys") == 1


def test_code_that_was_cached_without_the_marks_is_not_reused(monkeypatch):
    def backend(module, inputs):
        return inductor.compile_graph(module, inputs, {})

    def post_compile(graph, *args):
        static.append(len(graph.fx_kwargs["static_input_idxs"]))
        return usual(graph, *args)

    model, static, usual = Net("cpu", step), [], compile_fx.CompiledFxGraph.post_compile
    monkeypatch.setattr(compile_fx.CompiledFxGraph, "post_compile", post_compile)
    with torch.no_grad():
        for one in backend, with_static_caches(backend):
            compile_isolated(model, one)(torch.randn(1, 4), Cache("cpu"))
    assert static[1] == static[0] + 2
