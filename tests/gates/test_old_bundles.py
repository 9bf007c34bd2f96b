"""`verify` on a bundle whose kernels passed the gates of their day."""

from pathlib import Path

import pytest
import torch
from msgspec import structs
from torch import nn

import kopt
from kopt.bundle.reader import read_bundle
from kopt.bundle.schema import Evidence
from kopt.bundle.writer import write_bundle
from kopt.graph.environment import environment
from kopt_cli.main import main

# kopt 0.1.0 built it for `Heads`, on a CPU with `speed_gate=False`.
BUNDLE = Path(__file__).parents[1] / "fixtures" / "released-v1.kopt"


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.features, self.score, self.last = nn.Linear(32, 32), nn.Linear(64, 256), nn.Linear(64, 64)

    def forward(self, x, y, tokens):
        return self.features(x), self.score(y).mean(-1).sigmoid(), self.last(tokens)[:, -1]


@pytest.fixture(scope="module")
def result():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model, inputs = Heads().eval(), (torch.randn(32, 32), torch.randn(64, 64), torch.randn(2, 128, 64))
    return kopt.verify(model, inputs, BUNDLE, accuracy_only=True, quiet=True, workers=1)


def test_the_faulty_kernels_fail_with_the_advice_to_rebuild_and_the_sound_one_passes(result):
    assert [gate.status for gate in kopt.inspect(BUNDLE).evidence[0].gates if gate.gate == "region"] == ["passed"] * 3
    gates = {gate.replacement.partition("-")[0]: gate for gate in result.evidence.gates if gate.gate == "region"}
    assert not result.passed and (gates["slice_first"].status, gates["slice_first"].detail) == ("passed", "")
    for rule, draw in {"split_matmul": "huge column or weight", "reduce_first": "infinity of one sign"}.items():
        assert (gates[rule].status, gates[rule].draws[-1].name) == ("failed", draw)
        assert gates[rule].detail.endswith("Rebuild it with `kopt build`.")


def test_the_command_prints_that_advice_and_exits_with_1(result, monkeypatch, capsys):
    monkeypatch.setattr("kopt.pipeline.verify.verify_bundle", lambda *_: result)
    with pytest.raises(SystemExit) as caught:
        main(["verify", str(BUNDLE), "heads:spec"])
    assert (caught.value.code, capsys.readouterr().out.count("Rebuild it with `kopt build`.")) == (1, 2)


def test_a_range_whose_inputs_are_in_dynamo_s_order_is_still_served(tmp_path):
    class Pooled(nn.Linear):
        def forward(self, x):
            return super().forward(x).mean(-1)

    # kopt 0.1.0 built it for lengths of 5 to 9.
    model, path = Pooled(32, 48).eval(), BUNDLE.with_name("released-range-v1.kopt")
    here = Evidence(environment(torch.device("cpu"), True), 0, ())
    write_bundle(structs.replace(read_bundle(path).bundle, evidence=(here,)), tmp_path / "here.kopt")
    with torch.no_grad():
        fast = kopt.load(model, tmp_path / "here.kopt", frozen=True, strict=True, on_miss="raise")
        for x in (torch.randn(2, 5, 32), torch.randn(2, 8, 32)):
            torch.testing.assert_close(fast(x), model(x))
    assert kopt.status(fast).calls["optimised"] == 2
