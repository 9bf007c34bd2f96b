"""`verify` on a bundle whose kernels passed the gates of their day."""

from pathlib import Path

import pytest
import released

import kopt
from kopt_cli.main import main

BUNDLE = Path(__file__).parents[1] / "fixtures" / "released-v1.kopt"


@pytest.fixture(scope="module")
def result():
    spec = released.spec()
    return kopt.verify(spec.model, spec.inputs, BUNDLE, accuracy_only=True, quiet=True, workers=1)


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
        main(["verify", str(BUNDLE), "released:spec"])
    assert (caught.value.code, capsys.readouterr().out.count("Rebuild it with `kopt build`.")) == (1, 2)
