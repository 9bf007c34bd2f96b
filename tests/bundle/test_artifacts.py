"""Bundles that were built on a GPU must open, whole, in every later release."""

from pathlib import Path

import pytest
import torch

import kopt
from kopt.bundle.archive import read_bundle
from kopt.graph.replacement import Program

ARTIFACTS = Path(__file__).parents[2] / "artifacts"
LINEAR = ARTIFACTS / "linear-v1.kopt"


@pytest.mark.parametrize("path", sorted(ARTIFACTS.glob("*.kopt")), ids=lambda path: path.name)
def test_a_reference_bundle_opens_with_its_sources_map_and_evidence(path):
    found = kopt.inspect(path)
    (evidence,) = found.evidence
    assert (found.format, evidence.environment.arch) == (1, "sm_90")
    assert [(gate.gate, gate.status) for gate in evidence.gates] == [
        (gate, "passed") for gate in ("static", "region", "model", "speed")
    ]
    (placement,) = found.stitch.calls[0].graphs[0].placements
    assert "vendor" in [launch.kind for launch in placement.displaces]
    (replacement,) = found.stitch.replacements
    program = Program(read_bundle(path).bundle.sources[replacement.id], replacement.config, replacement.autotune)
    assert program.uses_triton and program.config in program.configs


def test_the_stored_kernel_still_compiles():
    bundle = read_bundle(LINEAR).bundle
    (replacement,) = bundle.stitch.replacements
    x, weight, bias = (torch.empty(shape, device="meta") for shape in [(1024, 8192), (8192, 8192), (8192,)])
    kernels = Program(bundle.sources[replacement.id], replacement.config).cross_compile([x], [weight, bias])
    assert "wgmma" in kernels[-1].asm["ptx"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine that the evidence does not cover")
def test_a_gpu_bundle_is_refused_on_a_cpu():
    with pytest.raises(kopt.IncompatibleBundle, match="--stamp"):
        kopt.load(torch.nn.Linear(2, 2), LINEAR, strict=True)
