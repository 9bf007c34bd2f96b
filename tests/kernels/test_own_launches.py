"""A model's own Triton launches in its graph: fingerprints, regions, gates and loading."""

import launchers
import pretend
import pytest
import torch
import triton
import triton.language as tl
from stand_ins import randn
from stitching import bundle_for, saved, trace_of
from torch.testing import assert_close

import kopt
from kopt._torch.serving import inductor
from kopt._torch.serving.dynamo import compile_isolated
from kopt._torch.serving.interpreter import around_launches, interpreting
from kopt.bundle.schema import Launch
from kopt.capture.model import CapturedModel
from kopt.capture.schema import Settings
from kopt.capture.writes import preserved
from kopt.errors import FallbackWarning
from kopt.gates.region import RegionGate
from kopt.graph.printing import as_replacement
from kopt.graph.rebuild import to_module
from kopt.graph.regions import Cutter, extract
from kopt.graph.replacement import LoadedReplacement
from kopt.pipeline.device.model_gates import ModelGates
from kopt.profile.costs import Costs
from kopt.profile.roofline import Ceilings
from kopt.runtime.snapshot import Reachable
from kopt.spec import Call, Spec

X, Y = randn(3, 8), randn(3, 8, seed=1)
ATEN_ADD = "import torch\ndef run(x, y):\n    return x + y"


@pytest.fixture(autouse=True)
def without_code_generation(monkeypatch):
    monkeypatch.setattr(inductor, "compile_graph", lambda module, inputs, config: interpreting()(module.forward))


def graph_of(fn, *inputs):
    (traced,) = trace_of(fn, inputs).calls[0].graphs
    return traced


def region_of(fn, *inputs, writing=True):
    graph = graph_of(fn, *inputs).graph
    return extract(graph, Cutter(graph).cut(graph.launches[:1], writing))


def scaled_by(factor):
    FACTOR = tl.constexpr(factor)

    @triton.jit
    def scale_kernel(x, out):
        at = tl.arange(0, 8)
        tl.store(out + at, tl.load(x + at) * FACTOR)

    def scale(x):
        out = x.new_empty(8)
        scale_kernel[(1,)](x, out)
        return out

    return scale


@pytest.mark.parametrize("fn", [launchers.add, launchers.add_op, launchers.Add.apply], ids=["plain", "op", "function"])
def test_a_launch_has_the_fingerprint_that_bundles_hold_however_it_is_wrapped(fn):
    assert graph_of(fn, X, Y).fingerprint == "5584e1f8feae3c967cae62c005de010e"


def test_an_edit_inside_a_kernel_makes_the_bundle_fall_back(tmp_path):
    path = saved(bundle_for(scaled_by(2.0), (X,), "launch", "def run(x):\n    return x[0] * 0"), tmp_path)
    assert kopt.load(scaled_by(2.0), path)(X).eq(0).all()
    with pytest.warns(FallbackWarning, match="is not among the bundle's"):
        assert_close(kopt.load(scaled_by(3.0), path)(X), X[0] * 3)


def test_a_region_is_a_source_of_its_own_with_the_helpers_and_constants_that_it_needs():
    source = as_replacement(region_of(launchers.autotuned, X))
    assert_close(LoadedReplacement(source).run([X], ())[0], torch.nn.functional.leaky_relu(X, 0.25))
    assert "autotune" not in source


@pytest.mark.parametrize(("writing", "expected"), [(False, [X, X + Y]), (True, [X + Y])])
def test_a_launch_that_writes_in_place_changes_its_input_only_in_a_region_that_writes(writing, expected):
    x = X.clone()
    region = region_of(launchers.add_in_place, x, Y, writing=writing)
    assert_close([x, *LoadedReplacement(as_replacement(region)).run([x, Y], ())], expected)


def test_a_buffer_that_two_launches_share_is_no_output_while_it_is_unwritten():
    def halves(x):
        out = x.new_empty(2, *x.shape)
        for half in out:
            launchers.add_kernel[(1,)](x, x, half, x.numel(), 32)
        return out

    region = region_of(halves, X)
    assert [region.nodes[i].op for i in region.outputs] == ["getitem"]


def with_maxnreg(x):
    out = torch.empty_like(x)
    launchers.add_kernel[(1,)](x, x, out, x.numel(), 32, maxnreg=64)
    return out


@pytest.mark.parametrize(
    ("fn", "cause"), [(launchers.outside_the_allow_list, "in `tl.static_print(BLOCK)`"), (with_maxnreg, "sets maxnreg")]
)
def test_a_launch_that_no_replacement_could_repeat_stays_and_the_build_says_why(fn, cause):
    trace = trace_of(fn, (X,))
    graph, (warning,) = trace.calls[0].graphs[0].graph, trace.warnings
    assert Cutter(graph).cut(graph.launches) is None
    assert cause in warning


def test_the_original_kernel_is_the_reference_of_gate_2():
    region = region_of(launchers.add, X, Y)
    gate = RegionGate(region, [X, Y], to_module(region), 0, None)
    assert gate.screen(LoadedReplacement(ATEN_ADD)) is None
    assert "output 0" in gate.screen(LoadedReplacement(ATEN_ADD + " + 1e-4")).detail


def test_gate_3_judges_a_model_around_its_kernel():
    model = launchers.Residual(8)
    gates = ModelGates(CapturedModel(Spec(model, (X,)), Settings({}, 0, None)), 0)
    sources = ATEN_ADD, ATEN_ADD + " * 1.001"
    verdicts = [gates.accuracy(bundle_for(model, (X,), "launch", source)) for source in sources]
    assert [verdict.status for verdict in verdicts] == ["passed", "failed"]
    assert "`output`" in verdicts[1].detail


def test_what_a_kernel_writes_is_restored_though_it_is_too_large_to_copy_in_advance(monkeypatch):
    monkeypatch.setattr("kopt.runtime.snapshot._COPIED_BYTES", 0)
    x = X.clone()
    # As on a GPU, and unlike in the interpreter, torch sees nothing of the write.
    unseen = around_launches(lambda run, kernel, x, y, out, *args, **kwargs: out.numpy().fill(7))
    with unseen, preserved(launchers.add_in_place, Call(x, Y)) as snapshot:
        launchers.add_in_place(x, Y)
    assert torch.equal(x, X)
    assert list(snapshot.copies) == ["argument 0"]


def test_a_kernels_caches_are_no_part_of_the_models_state():
    found = Reachable(scaled_by(2.0), Call())
    assert (found.tensors, found.containers) == ({}, [])


def test_a_launch_with_open_sizes_serves_its_whole_range(tmp_path):
    rows = {0: torch.export.Dim("rows", min=2, max=9)}
    bundle = bundle_for(launchers.add, (X, Y), "launch", ATEN_ADD + " + 100", dynamic_shapes=(rows, rows))
    fast, x = kopt.load(launchers.add, saved(bundle, tmp_path), on_miss="raise"), randn(7, 8)
    assert_close(fast(x, 2 * x), 3 * x + 100)


def test_launches_that_write_views_compile(monkeypatch):
    def stacked(x):
        out = x.new_zeros(3, *x.shape)
        for part in out[1:]:
            launchers.add_kernel[(1,)](x, x, part, x.numel(), 32)
        return out

    monkeypatch.undo()
    compiled = compile_isolated(stacked, lambda module, inputs: inductor.compile_graph(module, inputs, {}))
    with torch.no_grad():
        assert_close(compiled(X), torch.stack([0 * X, 2 * X, 2 * X]))


def test_the_time_of_clearing_a_kernel_s_buffer_is_counted_once():
    graph = graph_of(launchers.atomic_total, X).graph
    (cleared,) = (i for i, node in enumerate(graph.nodes) if node.name == "new_zeros")
    launches = [Launch("x", "triton", 1.0, (i,), ()) for i in (cleared, *graph.launches)]
    costs = Costs(Cutter(graph), launches, (), Ceilings(1e6, 1e9, 0.001), pretend.GPU)
    assert costs.fused() == [{cleared, *graph.launches}]
