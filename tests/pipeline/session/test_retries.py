"""What the machine did is not held against a candidate, and builds side by side do not spoil each other."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from pretend import Device, Troubled, agents, build, matmul_then_scan, speedup
from scripted_server import scripted_server

from kopt.errors import ResourceError, diagnose
from kopt.pipeline.device import jobs


@pytest.mark.parametrize(
    "output",
    [
        "KeyboardInterrupt",
        "g++: fatal error: Killed signal terminated program cc1plus",
        "Command 'ptxas' died with <Signals.SIGKILL: 9>.",
        "OSError: [Errno 12] Cannot allocate memory",
        "OSError: [Errno 24] Too many open files",
    ],
)
def test_a_signal_or_a_shortage_gets_a_second_try(tmp_path, output):
    device = Troubled(jobs.TryCandidate, 1, matmul_then_scan, diagnose(output))
    assert speedup(build(tmp_path, device, llm_model=None)) > 1


@pytest.mark.parametrize("job", ["ProfileModel", "ExportTensors", "TryCandidate", "CountRegion", "GateModel"])
def test_a_full_disk_stops_the_agents_too_and_the_rerun_loses_nothing(tmp_path, job):
    def fails(_):
        raise ResourceError("No space left on device")

    full = Device()
    setattr(full, job, fails)
    with scripted_server(agents) as server:
        with pytest.raises(ResourceError, match="No space"):
            build(tmp_path / "full", full, llm_url=server.url, memory=False)
        resumed, undisturbed = (build(tmp_path / name, llm_url=server.url, memory=False) for name in ("full", "other"))
    assert resumed.sources == undisturbed.sources and speedup(resumed) > 1


def test_builds_that_share_a_work_folder_get_what_they_get_alone(tmp_path):
    def matmul_then_softmax(x, weight):
        return (x @ weight).softmax(1).cumsum(0)

    devices = [Device(model) for model in (matmul_then_scan, matmul_then_softmax) * 2]
    alone = [build(tmp_path / str(i), device, llm_model=None) for i, device in enumerate(devices)]
    with ThreadPoolExecutor(len(devices)) as threads:
        assert list(threads.map(lambda device: build(tmp_path, device, llm_model=None), devices)) == alone
    assert alone[0] != alone[1] and all(bundle.sources for bundle in alone)


def test_a_trial_that_was_won_is_not_run_again_without_the_speed_gate(tmp_path):
    first, second = Device(matmul_then_scan), Device(matmul_then_scan)
    build(tmp_path, first, llm_model=None)
    assert build(tmp_path, second, llm_model=None, speed_gate=False).stitch.replacements
    assert [any(isinstance(job, jobs.TryCandidate) for job in x.jobs) for x in (first, second)] == [True, False]
