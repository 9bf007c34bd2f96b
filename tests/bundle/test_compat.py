import pytest
from bundles import ENVIRONMENT
from msgspec.structs import replace

from kopt.bundle.compat import mismatch
from kopt.bundle.schema import Evidence, GateResult
from kopt.bundle.stamp import with_stamp


def evidence(status="passed", **changes):
    return Evidence(replace(ENVIRONMENT, **changes), 0, (GateResult("speed", status, call=0),))


def test_patch_versions_and_the_gpu_name_do_not_matter():
    assert mismatch([evidence(name="NVIDIA H200", torch="2.11.2", triton="3.6.1+git1a2b")], ENVIRONMENT) is None


@pytest.mark.parametrize(
    ("change", "values"),
    [
        ({"device": "cpu"}, "cuda here and cpu"),
        ({"arch": "sm_80"}, "sm_90 here and sm_80"),
        ({"torch": "2.1.1"}, "torch is 2.11 here and 2.1 "),
        ({"triton": "3.8.0"}, "Triton is 3.6 here and 3.8"),
        ({"precision": {"matmul_tf32": "True"}}, "matmul_tf32 is False here and True"),
        ({"precision": {}}, "matmul_tf32 is False here and unset"),
    ],
)
def test_a_mismatch_names_both_values(change, values):
    assert values in mismatch([evidence(**change)], ENVIRONMENT)


def test_any_one_evidence_covers():
    assert mismatch([evidence(arch="sm_80"), evidence("failed"), evidence("skipped")], ENVIRONMENT) is None


def test_failed_or_absent_evidence_covers_nothing():
    assert "speed gate failed" in mismatch([evidence("failed")], ENVIRONMENT)
    assert "no evidence" in mismatch([], ENVIRONMENT)


def test_the_reason_is_against_the_nearest_evidence():
    others = [evidence(arch="sm_80"), evidence(torch="2.14.1", triton="3.8.0"), evidence(torch="2.12.0")]
    assert mismatch(others, ENVIRONMENT) == "torch is 2.11 here and 2.12 in the evidence"


def test_repeated_stamps_cover_each_environment_and_stop_growing():
    built = evidence()
    stamps = [evidence(), evidence(torch="2.14.1"), evidence(arch="sm_80"), evidence(name="NVIDIA B100")]
    held = (built,)
    for seed in range(5):
        for stamp in stamps:
            held = with_stamp(held, replace(stamp, seed=seed))
    assert held == (built, *(replace(stamp, seed=4) for stamp in stamps))
    assert len(with_stamp(held, evidence(torch="2.14.2"))) == len(held)


def test_a_stamp_of_accuracy_alone_does_not_displace_one_that_was_timed():
    built, timed, untimed = evidence(arch="sm_80"), evidence(), evidence("skipped")
    assert with_stamp(with_stamp((built, timed), untimed), untimed) == (built, timed, untimed)
    assert with_stamp((built, timed, untimed), timed) == (built, timed)
