"""Bundles that were built on a GPU must open, whole, in every later release."""

from pathlib import Path

import pytest
import torch

import kopt
from kopt.bundle.reader import read_bundle
from kopt.graph.cross_compile import cross_compile
from kopt.graph.replacement import LoadedReplacement

ARTIFACTS = Path(__file__).parents[2] / "artifacts"
LINEAR = ARTIFACTS / "linear-v1.kopt"


@pytest.mark.parametrize("path", sorted(ARTIFACTS.glob("*.kopt")), ids=lambda path: path.name)
def test_a_reference_bundle_opens_with_its_sources_and_map(path):
    found, sources = kopt.inspect(path), read_bundle(path).bundle.sources
    (evidence,) = found.evidence
    assert (found.format, evidence.environment.arch) == (1, "sm_90")
    placements = [one for call in found.stitch.calls for graph in call.graphs for one in graph.placements]
    assert placements and all("vendor" in [launch.kind for launch in one.displaces] for one in placements)
    assert {one.replacement for one in placements} == {one.id for one in found.stitch.replacements} == set(sources)
    for replacement in found.stitch.replacements:
        loaded = LoadedReplacement(sources[replacement.id], replacement.config, replacement.autotune)
        assert loaded.config in loaded.configs
        assert loaded.uses_triton != (replacement.origin == "rule:pool_first")  # that one is in ATen


def test_a_bundle_for_one_shape_keeps_its_evidence():
    found = kopt.inspect(LINEAR)
    assert len(found.stitch.replacements) == len(found.stitch.calls[0].graphs[0].placements) == 1
    assert [(gate.gate, gate.status) for gate in found.evidence[0].gates] == [
        (gate, "passed") for gate in ("static", "region", "model", "speed")
    ]


def test_a_bundle_for_a_range_keeps_its_bounds_and_each_corners_evidence():
    found = kopt.inspect(ARTIFACTS / "bert-range-v1.kopt")
    bounds = [[(bound.name, bound.min, bound.max) for bound in call.bounds] for call in found.stitch.calls]
    assert bounds == 2 * [[("batch", 1, 64), ("length", 16, 512)]]
    proved = [gate.sizes for gate in found.evidence[0].gates if (gate.gate, gate.status) == ("model", "passed")]
    assert all({"batch": batch, "length": length} in proved for batch in (1, 64) for length in (16, 512))


def test_a_recurrent_call_keeps_its_mark():
    (call,) = kopt.inspect(ARTIFACTS / "3-38-tf32-v1.kopt").stitch.calls
    assert call.recurrent


def test_the_stored_kernel_still_compiles():
    bundle = read_bundle(LINEAR).bundle
    (replacement,) = bundle.stitch.replacements
    x, weight, bias = (torch.empty(shape, device="meta") for shape in [(1024, 8192), (8192, 8192), (8192,)])
    kernels = cross_compile(LoadedReplacement(bundle.sources[replacement.id], replacement.config), [x], [weight, bias])
    assert "wgmma" in kernels[-1].asm["ptx"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine that the evidence does not cover")
def test_a_gpu_bundle_is_refused_on_a_cpu():
    with pytest.raises(kopt.IncompatibleBundle, match="--stamp"):
        kopt.load(torch.nn.Linear(2, 2), LINEAR, strict=True)
