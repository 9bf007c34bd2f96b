"""A Helion kernel as the Triton that it generates."""

import sys

import pytest
import torch
from msgspec import structs
from proposals import H100, proposed_by
from stand_ins import randn
from stitching import bundle_for, saved, trace_of
from torch.testing import assert_close

import kopt
from kopt._torch.serving import inductor
from kopt._torch.serving.interpreter import interpreting
from kopt.errors import FallbackWarning
from kopt.graph.replacement import LoadedReplacement
from kopt.runtime.helion import function_of

helion = pytest.importorskip("helion")

from kopt.examples.helion_norm import rms_norm  # noqa: E402

INPUTS = randn(2, 24), randn(24)
EXPECTED = torch.nn.functional.rms_norm(INPUTS[0], (24,), INPUTS[1], 1e-5)
MARKED = "def run(x, scale):\n    return x * scale"


@pytest.fixture(autouse=True)
def without_code_generation(monkeypatch):
    monkeypatch.setattr(inductor, "compile_graph", lambda module, inputs, config: interpreting()(module.forward))


@pytest.fixture(scope="module")
def call():
    return trace_of(rms_norm, INPUTS).calls[0]


@pytest.fixture(scope="module")
def bundle(call):
    return with_generated(bundle_for(function_of([call.generated]), INPUTS, "launch", MARKED), call.generated)


def with_generated(bundle, source):
    calls = (structs.replace(bundle.stitch.calls[0], generated=source),)
    return structs.replace(bundle, stitch=structs.replace(bundle.stitch, calls=calls))


def test_its_block_sizes_are_searched(call):
    source = proposed_by(["block_sizes"], call.graphs[0].graph, H100)[0].source
    configs = LoadedReplacement(source).configs
    assert len({config["_BLOCK_SIZE_0"] for config in configs}) > 1
    assert all(config["_BLOCK_SIZE_1"] == config["_BLOCK_SIZE_2"] for config in configs)
    assert_close(LoadedReplacement(source, configs[0]).run(INPUTS, ())[0], EXPECTED)


def test_its_bundle_serves_without_helion(bundle, tmp_path, monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "helion"]:
        monkeypatch.setitem(sys.modules, name, None)
    path = saved(bundle, tmp_path)
    fast = kopt.load(None, path, strict=True)
    assert_close(fast(*INPUTS), INPUTS[0] * INPUTS[1])
    with interpreting(), torch.compiler.set_stance("force_eager"):  # torch.compile itself has no Triton on a CPU
        assert_close(kopt.load(None, path, disable=True)(*INPUTS), EXPECTED)
    with pytest.warns(FallbackWarning), pytest.raises(kopt.IncompatibleBundle, match="holds no kernel for the call"):
        fast(randn(4, 24), INPUTS[1])


def test_loading_with_the_kernel_notices_an_edit_and_runs_it(bundle, tmp_path):
    path = saved(bundle, tmp_path)
    assert_close(kopt.load(rms_norm, path, on_miss="raise")(*INPUTS), INPUTS[0] * INPUTS[1])
    edited = helion.kernel(rms_norm.fn, config=helion.Config(block_sizes=[2, 32, 32], pid_type="persistent_blocked"))
    with pytest.warns(FallbackWarning, match="is not among the bundle's"):
        assert_close(kopt.load(edited, path)(*INPUTS), EXPECTED)


def test_generated_source_passes_the_allow_list_before_it_runs(bundle, call, tmp_path):
    path = saved(with_generated(bundle, f"import os\n{call.generated}"), tmp_path)
    with pytest.raises(kopt.BundleError, match="`import os` is not allowed"):
        kopt.load(None, path)


def test_another_bundle_needs_its_model(bundle, tmp_path):
    with pytest.raises(kopt.KoptError, match="only a Helion kernel's bundle"):
        kopt.load(None, saved(with_generated(bundle, None), tmp_path))


def test_a_kernel_that_would_tune_itself_is_refused():
    with pytest.raises(kopt.KoptError, match="the one `config=` to beat"):
        trace_of(helion.kernel(rms_norm.fn), INPUTS)
