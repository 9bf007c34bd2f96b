"""Regions that write the graph's inputs: cutting, the contract, and the code that Inductor makes of them."""

import json
import re

import caches
import msgspec
import pytest
import torch
from graphs import numbers
from stitching import saved
from torch.testing import assert_close

import kopt
from benchmarks.rehearsal import pretend
from kopt._torch.serving import inductor
from kopt.bundle.schema import Placement
from kopt.bundle.writer import to_members
from kopt.errors import ReplacementError
from kopt.graph.blocks import find_blocks
from kopt.graph.convert import allocate
from kopt.graph.fingerprint import fingerprint
from kopt.graph.ir import Graph
from kopt.graph.printing import as_replacement, op_names
from kopt.graph.rebuild import to_module
from kopt.graph.regions import Cutter, extract
from kopt.graph.replacement import LoadedReplacement
from kopt.graph.trace import AtenGraph, trace_function
from kopt.pipeline.stages.locate import Locator
from kopt.rules import rendered
from kopt.rules.draft import Draft
from kopt.rules.matching import RuleGraph
from kopt.runtime.prepared import WeightStore
from kopt.runtime.stitching import PlacedReplacement, compile_stitched
from tests.proposals import H100

STORE = """
import triton
import triton.language as tl


@triton.jit
def store(cache, at, x, N: tl.constexpr):
    n = tl.arange(0, N)
    tl.store(cache + tl.load(at) * N + n, tl.load(x + n) * 2)


def run(x, cache, at):
    store[(1,)](cache, at, x, x.shape[1])
"""


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def without_code_generation(monkeypatch):
    monkeypatch.setattr(inductor, "compile_graph", lambda module, inputs, config: module.forward)


def tensors(device="cpu"):
    return [x.to(device) for x in (torch.ones(1, 4), torch.arange(24.0).view(6, 4), torch.tensor([3]))]


def updating(results):
    """A function in the form that AOTAutograd gives. `results` gets the cache's old and new values."""

    def fn(x, cache, at):
        new = cache.index_copy(0, at, x * 2)
        made = results(cache, new)
        cache.copy_(new)
        return made

    return fn


def update_site(graph, **options):
    return Cutter(graph).cut(numbers(graph, "mul", "index_copy")[:2], **options)


def compiled(graph, inputs, sites, source):
    module, replacement = to_module(graph), LoadedReplacement(source)
    aten = AtenGraph(module, graph, list(module.graph.nodes), inputs, inputs, ())
    placed = [PlacedReplacement(replacement, site.inputs, site.outputs) for site in sites]
    return compile_stitched(aten, placed, WeightStore(), {})


def test_a_region_writes_an_input_only_if_the_graph_does_and_it_makes_the_whole_new_value():
    graph = trace_function(updating(lambda old, new: (new[1:].sum(),)), tensors())
    site = Cutter(graph).cut(numbers(graph, "mul", "index_copy", "slice"))
    assert (site.inputs, site.outputs, site.nodes[-1]) == ((0, 1, 2), (1,), graph.writes[1])
    assert Cutter(graph).cut(site.nodes, writing=False) == site
    assert update_site(graph, writing=False).outputs == tuple(numbers(graph, "index_copy"))
    assert Cutter(graph).cut([*numbers(graph, "mul"), graph.writes[1]]) is None
    unwritten = trace_function(lambda x, cache, at: (cache.index_copy(0, at, x * 2).sum(),), tensors())
    regions = [extract(one, update_site(one)) for one in (graph, unwritten)]
    assert [one.written for one in regions] == [(1,), ()] and len(set(map(fingerprint, regions))) == 2


def test_a_view_of_what_a_region_writes_is_no_input_of_its_own():
    def fn(x, cache, at):
        cache.copy_(cache.index_copy(0, at, x * cache[:1]))
        return ()

    graph = trace_function(fn, tensors())
    assert set(update_site(graph).inputs) == {0, 1, 2}


def test_a_region_that_reads_the_new_value_and_feeds_the_writer_is_not_compatible_with_it():
    def fn(x, cache, y):
        new, before = cache + x, y.sin()
        made = new.cos(), before.exp()
        cache.copy_(new)
        return made

    graph = trace_function(fn, [torch.ones(3) for _ in range(3)])
    cutter = Cutter(graph)
    writer, reader = (cutter.cut(numbers(graph, *names)) for names in (["add", "exp"], ["sin", "cos"]))
    assert not cutter.compatible([writer, reader])


@pytest.mark.parametrize("writing", [True, False])
def test_an_old_bundles_region_is_found_again_with_or_without_its_write(writing):
    graph = trace_function(updating(lambda old, new: (new.sum(),)), tensors())
    site = update_site(graph, writing=writing)
    spread = Placement("old", *(tuple(3 * i for i in part) for part in msgspec.structs.astuple(site)))
    assert Locator(Cutter(graph)).sites(spread, op_names(graph, site.nodes)) == [site]


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("x.mul_(2)", "an input that the region does not write"),
        ("return cache.index_copy_(0, at, x * 2)", "Do not return what it writes in place"),
        ("return cache.index_copy(0, at, x * 2)", "region has 0. It also writes 1 of its inputs in place"),
    ],
)
def test_the_contract_is_explained_to_a_replacement_that_breaks_it(body, complaint):
    graph = trace_function(updating(lambda old, new: ()), tensors())
    with pytest.raises(ReplacementError, match=complaint):
        compiled(graph, tensors(), [update_site(graph)], f"def run(x, cache, at):\n    {body}")


@pytest.mark.usefixtures("without_code_generation")
def test_the_regions_own_ops_and_a_draft_are_replacements():
    fn = updating(lambda old, new: (new - old,))
    graph = trace_function(fn, tensors())
    region = RuleGraph(graph, H100).region(numbers(graph, "mul", "index_copy"), writing=True)
    x, cache, at = map(region.variable, region.inputs)
    draft = Draft(region, "a write", run=[f"{cache}.index_copy_(0, {at}, {x} * 2)"])
    for source in (as_replacement(region.graph), rendered("test", draft).source):
        ours, theirs = tensors(), tensors()
        assert_close((compiled(graph, tensors(), [region.site], source)(*ours), ours), (fn(*theirs), theirs))


def test_a_new_value_that_the_graph_returns_is_not_written_in_place():
    graph = trace_function(updating(lambda old, new: (new.clone(),)), tensors())
    assert update_site(graph).outputs == tuple(numbers(graph, "index_copy"))


def test_under_inductor_a_copy_of_the_new_value_is_not_the_inputs_memory():
    copies = (lambda new: torch.stack([new]), lambda new: new * 1, lambda new: new.repeat(1, 1)[3:])

    def fn(x, at, *caches):
        return [
            updating(lambda old, new, copy=copy: copy(new))(x, one, at)
            for copy, one in zip(copies, caches, strict=True)
        ]

    ours, theirs = ([*tensors()[::2], *(tensors()[1] for _ in copies)] for _ in range(2))
    graph = trace_function(fn, ours)
    sites = [Cutter(graph).cut([i - 1, i]) for i in numbers(graph, "index_copy")]
    assert [site.outputs for site in sites] == [(2,), (3,), (4,)]
    found, expected = compiled(graph, ours, sites, STORE)(*ours), fn(*theirs)
    assert_close(ours, theirs)
    torch._foreach_zero_(ours)
    assert_close(list(found), expected)


def test_under_inductor_the_old_value_is_still_read_before_and_after_the_write():
    def fn(x, cache, at, other):
        early = x + cache[3:4]  # which Inductor computes again wherever it is read
        new, newer = cache.index_copy(0, at, early * 2), other.index_copy(0, at, x * 2)
        made = early + new, other - newer
        cache.copy_(new), other.copy_(newer)
        return made

    ours, theirs = ([*tensors(), tensors()[1] + 1] for _ in range(2))
    graph = trace_function(fn, ours)
    sites = [Cutter(graph).cut([i - 1, i]) for i in numbers(graph, "index_copy")]
    assert_close((compiled(graph, ours, sites, STORE)(*ours), ours), (fn(*theirs), theirs))


def compiled_for_a_gpu(graph, sites):
    """Inductor's code, on fake tensors. The graph was traced on a CPU."""
    graph = msgspec.json.decode(msgspec.json.encode(graph).replace(b'"cpu"', b'"cuda"'), type=Graph)
    with pretend.fake_mode():
        inputs = [allocate(graph.tensor(i)) for i in graph.inputs]
    code = pretend.code_of(lambda: compiled(graph, inputs, sites, caches.DECODE))
    return code[code.index("def call(") : code.index("return (", code.index("def call("))]


@pytest.mark.skipif(torch.cuda.is_available(), reason="it pretends to have a GPU")
def test_a_cache_is_not_copied_because_the_graph_returns_a_view_of_it():
    code = compiled_for_a_gpu(trace_function(updating(lambda old, new: (new[:2],)), tensors()), [])
    assert ".run(" in code and "empty_strided" not in code


@pytest.fixture(scope="module")
def llama():
    model = caches.llama()
    bundle, graph = caches.bundle_with(model, [caches.step(model)], caches.attention_sites, caches.DECODE)
    return model, bundle, graph


@pytest.mark.skipif(torch.cuda.is_available(), reason="it pretends to have a GPU")
def test_inductor_launches_the_kernel_on_the_cache_itself_and_makes_the_mask_once(llama):
    *_, graph = llama
    code, sites = compiled_for_a_gpu(graph, caches.attention_sites(graph)), list(caches.attention_sites(graph))
    assert not re.search(r"empty_strided_cuda\(\(1, 2, 16, 8\)", code)
    for launch, site in zip(re.findall(r"decode_0\.run\(.*", code), sites, strict=True):
        assert ", ".join(f"arg{i}_1" for i in site.outputs[1:]) in launch
    assert len(re.findall(r"empty_strided_cuda.*torch.bool", code)) == len(re.findall(r"_le_.*\.run\(", code)) == 1


@pytest.mark.usefixtures("without_code_generation")
def test_a_loaded_llama_fills_its_cache_as_eager_does(llama, tmp_path):
    model, bundle, _ = llama
    fast = kopt.load(model, saved(bundle, tmp_path), on_miss="raise")
    caches.assert_same_steps(fast, model)
    assert kopt.status(fast).applied == ("own",)


@pytest.mark.gpu
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_loaded_llama_fills_its_cache_on_a_gpu(tmp_path, frozen, mode):
    model, options = caches.llama().cuda(), {"compile": {"mode": mode}, "frozen": frozen}
    bundle, _ = caches.bundle_with(model, [caches.step(model)], caches.attention_sites, caches.DECODE, **options)
    fast = kopt.load(model, saved(bundle, tmp_path), on_miss="raise", frozen=frozen)
    caches.assert_same_steps(fast, model)
    assert kopt.status(fast).applied == ("own",)


def test_a_block_holds_its_writes_and_its_own_ops_replace_it(llama):
    *_, graph = llama
    (layers,) = (block for block in find_blocks(graph) if len(block.sites) == 2)
    region = extract(graph, layers.sites[0])
    assert [region.tensor(i).shape for i in region.written] == [(), (1, 2, 16, 8), (1, 2, 16, 8)]
    ours = [allocate(region.tensor(i)).copy_(torch.rand(region.tensor(i).shape) + 1) for i in region.inputs]
    theirs, data = [x.clone() for x in ours], sum(node.kind == "data" for node in region.nodes)
    found = LoadedReplacement(as_replacement(region)).run(ours[:data], ours[data:])
    assert_close((found, ours), (to_module(region)(*theirs)[:1], theirs))


class Logging(torch.nn.Module):
    def forward(self, x, cache, at):
        cache.index_copy_(0, at, x * 2)
        return cache


def logging_bundle(**options):
    return caches.bundle_with(Logging(), tuple(tensors()), lambda graph: [update_site(graph)], STORE, **options)[0]


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.usefixtures("without_code_generation")
def test_a_cache_of_any_length_is_written_and_returned_as_itself(tmp_path, frozen):
    bundle = logging_bundle(dynamic_shapes=(None, {0: torch.export.Dim("length", min=4, max=64)}, None))
    fast = kopt.load(Logging(), saved(bundle, tmp_path), on_miss="raise", frozen=frozen)
    for length in (5, 64):
        x, cache, at = torch.randn(1, 4), torch.randn(length, 4), torch.tensor([length - 1])
        expected = Logging()(x, cache.clone(), at)
        assert fast(x, cache, at) is cache and torch.equal(cache, expected)
    assert kopt.status(fast).applied == ("own",)


def test_only_a_bundle_that_writes_is_kept_from_readers_of_the_first_format():
    functional = caches.bundle_with(Logging(), tuple(tensors()), lambda g: [update_site(g, writing=False)], STORE)[0]
    manifests = [to_members(bundle)["manifest.json"] for bundle in (functional, logging_bundle())]
    assert [json.loads(text)["format"] for text in manifests] == [1, 2]
