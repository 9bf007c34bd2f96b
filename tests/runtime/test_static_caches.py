"""torch records no CUDA graph for a step that writes a cache, unless it is told that the cache stays in place."""

import torch
from replaying import GRAPHS, LINEAR, Cache, Net, check_step, decode
from stitching import bundle_for, saved
from torch._inductor import compile_fx

import kopt
from kopt._torch.serving import inductor, static_caches
from kopt._torch.serving.dynamo import compile_isolated
from kopt._torch.serving.static_caches import with_static_caches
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


def like_torchs_graphs(module, inputs, config):
    """Hands the code to `cudagraphify`, as Inductor does on a GPU."""
    nodes = module.graph.find_nodes(op="placeholder")
    static = [i for i, x in enumerate(nodes) if x.meta["tensor_dict"]]
    written = [i for i, x in enumerate(nodes) if x.meta["example_value"]._version]
    run = compile_fx.cudagraphify(lambda x: module.forward(*x), static_input_idxs=static, mutated_input_idxs=written)
    return lambda *args: run(list(args))


def test_torch_records_a_step_that_kopt_cannot_replay_for_only_so_many_caches(tmp_path, device, monkeypatch):
    def noting(model, x, cache):
        cache.last = [x]
        return {"sum": step(model, x, cache), "cache": cache}

    def cudagraphify(code, static_input_idxs, **options):
        def run(inputs):
            graphed.append(tuple(inputs[i].data_ptr() for i in static_input_idxs))
            return graph(inputs)

        graph = code if device == "cpu" else usual(code, static_input_idxs, **options)
        return run

    model, x, graphed, usual = Net(device, noting), torch.randn(1, 4, device=device), [], compile_fx.cudagraphify
    bundle = bundle_for(model, lambda m: m(x, Cache(device))["sum"], "none", compile=GRAPHS)
    monkeypatch.setattr(static_caches, "MOST_MOVES", 3)
    monkeypatch.setattr(compile_fx, "cudagraphify", cudagraphify)
    if device == "cpu":
        monkeypatch.setattr(inductor, "compile_graph", like_torchs_graphs)
    fast, caches = kopt.load(model, saved(bundle, tmp_path)), [Cache(device) for _ in range(9)]
    for cache in caches * 3:
        vars(cache).pop("last", None)
        check_step(fast, model, cache)
    assert (len(graphed), len(set(graphed))) == (12, 4)
    why, limit = kopt.status(fast).not_replayed
    assert "changes a Python object" in why and "runs without a CUDA graph" in limit
