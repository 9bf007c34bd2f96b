"""Starting a build from an old bundle."""

import random

import pytest
import torch
from msgspec import structs
from pretend import Device, agents, build, in_session, matmul_then_scan, role, source, two_passes
from scripted_server import call, scripted_server
from stitching import saved, trace_of

import kopt
from kopt.bundle.schema import Argument, Bound, BuildRecord, GateResult, Placement, TensorType
from kopt.capture.schema import Sample, TracedCall, TracedGraph
from kopt.graph.printing import op_names
from kopt.graph.regions import Cutter
from kopt.graph.trace import trace_function
from kopt.pipeline.build import run_stages
from kopt.pipeline.device import jobs
from kopt.pipeline.stages.locate import Locator
from kopt.pipeline.stages.survey import with_views_between


def edited(x):
    """`two_passes` twice, at other node numbers, and with another op between the first one's two."""
    first, aside = x.exp().cumsum(0), x.sin()
    return (first.softmax(1) + aside).cumsum(0).softmax(1)


def shifted(x):
    return two_passes(x.exp()).sin()


def other_axis(x):
    return x.cumsum(1).softmax(1)


def other_ops(x):
    return x.sin().exp()


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """The agents' fusion of two launches, which no survey lists."""
    with scripted_server(agents) as server:
        bundle = build(tmp_path_factory.mktemp("old"), llm_url=server.url, iterations=1)
    assert [one.origin for one in bundle.stitch.replacements] == ["agent:executor"]
    return bundle


def rebuilt(folder, old, device, **options):
    return in_session(run_stages, folder, device, start_from=saved(old, folder), **options)


def rewritten(bundle, text):
    return structs.replace(bundle, sources=dict.fromkeys(bundle.sources, text))


def test_a_fused_region_is_found_wherever_an_edit_put_it_and_gated_again(tmp_path, old):
    device = Device(edited)
    new = rebuilt(tmp_path, old, device)
    (one,) = old.stitch.replacements
    assert one in new.stitch.replacements and new.sources[one.id] == old.sources[one.id]
    placed = [p.nodes for p in new.stitch.calls[0].graphs[0].placements if p.replacement == one.id]
    assert placed == [(2, 4), (6, 7)]
    assert {gate.gate for gate in new.evidence[0].gates if gate.replacement == one.id} == {"static", "region"}
    assert any(isinstance(job, jobs.GateModel) and one.id in job.staged.sources for job in device.jobs)
    assert f"Carried over: {one.id} (agent:executor)" in new.build.notes
    assert not any(str(tmp_path) in note for note in new.build.notes)


def test_a_region_that_moved_as_a_block_needs_no_build_record(tmp_path, old):
    new = rebuilt(tmp_path, structs.replace(old, build=BuildRecord()), Device(shifted))
    assert old.stitch.replacements[0] in new.stitch.replacements


@pytest.mark.parametrize(
    ("model", "text", "options", "why"),
    [
        (other_ops, source(3.0), {}, "its region (cumsum, _softmax) does not occur"),
        (other_axis, source(3.0), {}, "only with other shapes, strides, dtypes, devices or constants"),
        (two_passes, "import os\n", {}, "failed the static gate"),
        (two_passes, "def run(:\n", {}, "failed the static gate"),
        (two_passes, source(3.0, "WRONG"), {}, "failed the region gate"),
        (two_passes, source(3.0, "DRIFTS"), {}, "failed the model gate: The logits drift."),
        (two_passes, source(0.9), {}, "not faster: 0.90x"),
        (two_passes, source(9.0, "HOLDS 100"), {"max_extra_memory": 99}, "do not fit --max-extra-memory"),
    ],
)
def test_the_notes_say_why_a_replacement_was_not_carried_over(tmp_path, old, model, text, options, why):
    new = rebuilt(tmp_path, rewritten(old, text), Device(model), **options)
    assert text not in new.sources.values()
    assert "0 of its 1 replacements" in new.build.notes[0]
    assert new.build.notes[1].startswith("Not carried over: ") and why in new.build.notes[1]


def test_what_a_rule_proposes_again_is_tried_once(tmp_path):
    first, second = Device(matmul_then_scan), Device(matmul_then_scan)
    old = in_session(run_stages, tmp_path / "old", first)
    new = rebuilt(tmp_path, old, second)
    assert old.stitch.replacements and new.stitch == old.stitch
    assert len(second.jobs) == len(first.jobs)


@pytest.mark.parametrize(("speed", "note"), [(1.5, "its place went to split_matmul-"), (3.0, "Carried over")])
def test_old_replacements_compete_with_the_rules(tmp_path, speed, note):
    old = in_session(run_stages, tmp_path / "old", Device(matmul_then_scan))
    new = rebuilt(tmp_path, rewritten(old, source(speed)), Device(matmul_then_scan))
    assert len(new.sources) == 1 and (source(speed) in new.sources.values()) == (speed > 2)
    assert note in new.build.notes[1]


def test_vendor_keep_holds_for_old_replacements(tmp_path, old):
    class Library(Device):
        def ProfileModel(self, job):
            profile = super().ProfileModel(job)
            launches = tuple(structs.replace(launch, kind="vendor") for launch in profile.launches[0][0])
            return structs.replace(profile, launches=((launches,),))

    new = rebuilt(tmp_path, old, Library(), vendor="keep")
    assert not new.sources and "--vendor keep" in new.build.notes[1]


@pytest.mark.parametrize(("iterations", "speed"), [(0, "4.0"), (1, "6.0")])
def test_the_agents_start_from_an_old_replacement(tmp_path, old, iterations, speed):
    def fusing_nothing(request):
        return call("decide", {"fuse": []}) if role(request) == "analyst" else agents(request)

    with scripted_server(fusing_nothing) as server:
        llm = {"llm_url": server.url, "llm_model": "scripted", "iterations": iterations}
        new = rebuilt(tmp_path, rewritten(old, source(4.0)), Device(shifted), **llm)
    assert any(f"SPEED = {speed}" in text for text in new.sources.values())
    assert any("SPEED = 4.0" in request.text for request in server.requests if role(request) == "writer") == iterations


class Ranged(Device):
    def __init__(self, model, *sizes):
        super().__init__(model)
        self.samples = [Sample({"n": n}, trace_function(model, [torch.empty(n, 64)], weights=0)) for n in sizes]
        self.graph = self.samples[0].graph

    def TraceModel(self, job):
        trace, samples = super().TraceModel(job), tuple(self.samples)
        graphs = (TracedGraph(f"{len(self.ops):032}", self.graph, 1),)
        tensor = TensorType(("n", 64), (64, 1), "float32", "cpu")
        arguments = (Argument("0", tensor),)
        return structs.replace(trace, calls=(TracedCall(arguments, graphs, (Bound("n", 2, 64),), samples),))

    def GateOpenSizes(self, job):
        return GateResult("static", "passed")


def test_a_range_keeps_its_replacements_through_an_edit_and_a_new_example(tmp_path, old):
    text = source(9.0).replace("*inputs", "*inputs, size_n=64")
    first = rebuilt(tmp_path, rewritten(old, text), Ranged(shifted, 20, 64, 2))
    assert [one.config for one in first.stitch.replacements if first.sources[one.id] == text] == [{"size_n": 20}]
    (tmp_path / "second").mkdir()
    second = rebuilt(tmp_path / "second", first, Ranged(shifted, 9, 64, 2))
    ((name, config),) = [(one.id, one.config) for one in second.stitch.replacements if second.sources[one.id] == text]
    assert config == {"size_n": 9}
    assert {gate.sizes["n"] for gate in second.evidence[0].gates if gate.replacement == name and gate.sizes} == {64, 2}


@pytest.mark.parametrize(("content", "words"), [(None, "does not exist"), (b"not a bundle", "Cannot open the bundle")])
def test_a_bad_old_bundle_fails_before_the_model_runs(tmp_path, content, words):
    if content:
        (tmp_path / "old.kopt").write_bytes(content)
    with pytest.raises(kopt.BundleError, match=words):
        kopt.build(pytest.fail, (), tmp_path / "new.kopt", start_from=tmp_path / "old.kopt", work_dir=tmp_path / "w")
    assert not (tmp_path / "w").exists()


def test_any_region_of_a_transformer_is_found_from_its_ops():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, activation=torch.nn.functional.silu)
    model = torch.nn.TransformerEncoder(layer, 3, enable_nested_tensor=False).eval()
    graph = trace_of(model, (torch.randn(5, 2, 16),)).calls[0].graphs[0].graph
    cutter, draw, found = Cutter(graph), random.Random(0), 0
    locator, movable = Locator(cutter), {i for i, node in enumerate(graph.nodes) if node.kind != "fixed"}
    for _ in range(150):
        nodes = {draw.choice(sorted(movable - cutter.weight_only))}
        for _ in range(draw.randrange(25)):
            near = {j for i in nodes for j in (*graph.nodes[i].reads(), *cutter.users[i])}
            nodes.add(draw.choice(sorted(near & movable - cutter.weight_only or nodes)))
        if (site := cutter.cut(with_views_between(graph, nodes))) and (ops := op_names(graph, site.nodes)):
            # Spread out, so that no shift of the old numbers fits.
            spread = Placement("old", *(tuple(3 * i for i in part) for part in structs.astuple(site)))
            assert site in locator.sites(spread, ops)
            found += 1
    assert found > 50
