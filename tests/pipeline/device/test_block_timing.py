"""Timing a real block, which writes a cache, with candidates inside it."""

import pytest
import torch
from pretend import survey_of, timing

import kopt
from kopt._torch.serving.cuda_graphs import CudaGraphs
from kopt.capture.model import CapturedModel
from kopt.capture.schema import Settings
from kopt.gates.candidate import Candidate
from kopt.gates.trial import Trial
from kopt.graph.printing import as_replacement
from kopt.pipeline.device.block_timing import time_block
from kopt.pipeline.device.schema import Placed, RegionInputs
from kopt.pipeline.stages.contests import contests
from kopt.pipeline.stages.selection import everywhere
from kopt.profile.roofline import Ceilings
from kopt.profile.schema import Profile


class Layer(torch.nn.Linear):
    def __init__(self):
        super().__init__(8, 8, bias=False)
        self.register_buffer("cache", torch.ones(8, 8))
        self.register_buffer("at", torch.zeros(1, dtype=torch.long))

    def forward(self, x):
        self.cache.index_copy_(0, self.at, super().forward(x))
        self.at.add_(1)
        return x @ self.cache


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_equal_blocks_that_write_a_cache_are_one_contest_and_can_be_timed_again_and_again(
    tmp_path, monkeypatch, device
):
    def capture(*args):
        captured.append(usual(*args))
        return captured[-1]

    captured, usual, settings = [], CudaGraphs.capture, Settings({"mode": "reduce-overhead"}, 0, None)
    monkeypatch.setattr(CudaGraphs, "capture", capture)
    layers = torch.nn.Sequential(*(Layer() for _ in range(3))).to(device).eval()
    model = CapturedModel(kopt.Spec(layers, (torch.ones(1, 8, device=device),)), settings)
    trace = model.trace()
    survey = survey_of(trace, Profile((((),),), (({},),), Ceilings(1e6, 1e9, 0.001)))
    cutter = survey.cutters[0, 0]
    sites = [cutter.cut([i]) for i, node in enumerate(cutter.graph.nodes) if node.name == "index_copy"]
    (region,) = {survey.add(0, 0, site) for site in sites}
    assert region.graph.written
    candidate = Candidate(
        region.fingerprint, as_replacement(region.graph), "file:same", "", Trial((), timing=timing(2, 1))
    )

    (contest,) = contests(survey, everywhere(survey, 0, [candidate]))
    assert len(contest.repeated(contest.offers[0]).sites) == 3
    files = {node: str(tmp_path / str(node)) for node in contest.block.sites[0].inputs}
    model.export(0, 0, files)
    inputs = RegionInputs(trace.target, settings, contest.block.graph, tuple(files.values()))
    (placed,) = contest.placed(contest.offers)
    result = time_block(inputs, [placed])
    assert result.status == "passed" and len(result.timing.kopt_ms) > 8, result.detail
    assert len(captured) == (2 if device == "cuda" else 0)
    broken = Placed("def run(*inputs):\n    raise ValueError('a slip')\n", placed.pinned, placed.sites)
    assert "a slip" in time_block(inputs, [broken]).detail
