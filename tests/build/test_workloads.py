"""A workload through `build` and `verify`."""

import dataclasses
import itertools
import random

import numpy
import pytest
import torch
from torch import nn

import kopt
from kopt._torch.serving import inductor
from kopt.rules.draft import Draft
from kopt_cli.text.bundles import built


@dataclasses.dataclass
class Cache:
    past: torch.Tensor


class Decoder(nn.Linear):
    def forward(self, x, cache):
        cache.past = torch.cat([cache.past, super().forward(x)], 1)
        return cache.past.mean(1, keepdim=True)


class Speaker:
    def __init__(self):
        self.decoder = Decoder(8, 8, bias=False).eval()

    def speak(self, steps):
        x, cache = torch.ones(1, 1, 8), Cache(torch.randn(1, 3, 8))
        for _ in range(steps):
            x = self.decoder(x, cache)
        return x


def product(graph):
    region = graph.region([next(i for i, node in enumerate(graph.nodes) if node.name == "mm")])
    yield Draft(region, "the same product", run=[f"return {region.variable(0)} @ {region.variable(1)}.T"])


def test_the_closing_table_gives_what_is_covered_the_whole_time_and_the_cost_of_a_growing_cache(tmp_path, capsys):
    bundle = kopt.build(Speaker(), lambda x: x.speak(2), tmp_path / "a.kopt", rules="none", work_dir=tmp_path)
    for text in (capsys.readouterr().err, "\n".join(built(bundle))):
        assert "decoder decode: cache 3 to 4" in text and 'cache_implementation="static"' in text
    whole = bundle.evidence[0].gates[-1]
    assert (
        (whole.gate, whole.call) == ("speed", None) and len(whole.timing.kopt_ms) >= 3 and "the whole workload" in text
    )


def test_an_entry_point_s_replacement_passes_the_gates_and_verify_fails_if_a_call_misses(tmp_path, monkeypatch):
    monkeypatch.setattr("kopt.rules.RULES", {"product": product})
    monkeypatch.setattr(inductor, "compile_graph", lambda module, inputs, config: module.forward)
    model, path = Speaker(), tmp_path / "a.kopt"
    bundle = kopt.build(model, lambda x: x.speak(3), path, speed_gate=False, workers=1, work_dir=tmp_path)
    gates = [gate for gate in bundle.evidence[0].gates if gate.gate == "model"]
    assert [gate.sizes.get("cache") for gate in gates] == [4, 5, 3, None] and {x.status for x in gates} == {"passed"}
    assert all("fresh inputs 3" in [draw.name for draw in gate.draws] for gate in gates[:-1])

    found = kopt.verify(Speaker(), lambda x: x.speak(4), path, accuracy_only=True, workers=1)
    assert [gate.detail for gate in found.evidence.gates if gate.status == "failed"] == [
        "A call of the workload is not covered. argument 1.past: cache 6 is over the bundle's 5, in decoder. "
        "Build with such a call."
    ]


def test_a_build_whose_workload_misses_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(inductor, "compile_graph", lambda module, inputs, config: module.forward)
    steps = itertools.count(2)
    with pytest.raises(kopt.IncompatibleBundle, match=r"none was written.*cache 5 is over the bundle's 4"):
        kopt.build(Speaker(), lambda x: x.speak(next(steps)), tmp_path / "a.kopt", rules="none", work_dir=tmp_path)
    assert not (tmp_path / "a.kopt").exists()


def test_a_workload_that_draws_its_requests_makes_the_same_calls_in_every_run(tmp_path, monkeypatch):
    monkeypatch.setattr(inductor, "compile_graph", lambda module, inputs, config: module.forward)
    drawn, state = [], numpy.random.get_state()[1].tolist()

    def workload(speaker):
        drawn.append((random.random(), numpy.random.rand(), torch.rand(()).item()))
        return speaker.speak(2)

    kopt.build(Speaker(), workload, tmp_path / "a.kopt", rules="none", speed_gate=False, work_dir=tmp_path)
    assert len(drawn) > 1 == len(set(drawn)) and state == numpy.random.get_state()[1].tolist()
