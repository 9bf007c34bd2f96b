"""GPUs that the tests' machine lacks, as torch and the driver describe them."""

import contextlib
import ctypes
import types

import pytest
import torch
from bundles import sample_bundle
from msgspec import structs
from pretend import GPU, Device, build, matmul_then_scan

from kopt.bundle.compat import mismatch
from kopt.bundle.precompiled import Machine, differences
from kopt.errors import ResourceError
from kopt.graph.environment import environment
from kopt.graph.regions import Cutter
from kopt.graph.trace import trace_function
from kopt.pipeline import doctor
from kopt.pipeline.device import jobs
from kopt.rules import propose
from kopt.workers import device, exclusive
from kopt.workers.device import start
from kopt.workers.lock import DeviceLock

CUDA = torch.device("cuda", 0)
BUSY = "CUDA error: CUDA-capable device(s) is/are busy or unavailable"


@pytest.fixture
def install(monkeypatch, tmp_path):
    def install(name, gcn_arch_name, hip=None):
        facts = {"major": 9, "minor": 0, "total_memory": 2**36, "uuid": "fake", "multi_processor_count": 104}
        gpu = types.SimpleNamespace(name=name, gcnArchName=gcn_arch_name, **facts)
        monkeypatch.setenv("KOPT_LOCK_DIR", str(tmp_path))
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
        return gpu

    return install


def test_an_mi200_is_not_taken_for_hopper(install):
    install("NVIDIA H100", "NVIDIA H100")
    h100 = environment(CUDA)
    gpu = install("AMD Instinct MI250X", "gfx90a:sramecc+:xnack-", hip="7.0")
    mi200 = environment(CUDA)
    assert (h100.arch, mi200.arch) == ("sm_90", "gfx90a")
    evidence = [structs.replace(sample_bundle().evidence[0], environment=h100)]
    assert mismatch(evidence, h100) is None and "gfx90a here and sm_90" in mismatch(evidence, mi200)
    assert doctor._gpu(0, gpu).status == "warning"
    cutter = Cutter(trace_function(torch.mm, [torch.empty(512, 512)] * 2, weights=1))
    assert [any(x.uses_triton for x in propose(cutter.graph, where)) for where in (h100, mi200)] == [True, False]


def test_the_multiprocessors_bind_precompiled_code_and_not_evidence(install):
    gpu = install("NVIDIA H100", "")
    there = environment(CUDA)
    gpu.multi_processor_count = 60
    here = environment(CUDA)
    assert (there.multiprocessors, here.multiprocessors, environment(torch.device("cpu")).multiprocessors) == (
        104,
        60,
        0,
    )
    assert mismatch([structs.replace(sample_bundle().evidence[0], environment=there)], here) is None
    (difference,) = differences(Machine(there, "3.12", "1"), Machine(here, "3.12", "1"))
    assert "60 multiprocessors) here" in difference and "104 multiprocessors) there" in difference


@pytest.mark.parametrize(("mode", "status", "found"), [(3, 0, True), (0, 0, False), (3, 101, False)])
def test_the_driver_is_asked_for_the_compute_mode(install, monkeypatch, mode, status, found):
    def attribute(value, which, device):
        value[0] = {20: mode}[which]
        return status

    driver = types.SimpleNamespace(cuInit=lambda _: 0, cuDeviceGet=lambda *_: 0, cuDeviceGetAttribute=attribute)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
    assert exclusive.is_exclusive(0) == found
    assert ("nvidia-smi -c DEFAULT" in doctor._gpu(0, install("NVIDIA H100", "")).detail) == found


class Refusing(Device):
    """Its workers run the real jobs, until CUDA refuses them a context."""

    def __init__(self, known):
        super().__init__(matmul_then_scan)
        self.known = known

    def TraceModel(self, job):
        return structs.replace(super().TraceModel(job), exclusive=self.known)

    def OpenGpu(self, job):
        return job.execute()

    TryCandidate = OpenGpu


@pytest.mark.parametrize("known", [True, False])
def test_a_gpu_that_admits_no_worker_stops_the_build_and_fails_no_candidate(tmp_path, install, monkeypatch, known):
    def refuse(*_):
        raise torch.AcceleratorError(BUSY)

    install(GPU.name, "")
    monkeypatch.setattr("kopt.pipeline.device.device_region.set_precision", lambda *_: None)
    monkeypatch.setattr("kopt.workers.device.start", start.__wrapped__)  # which forgets a GPU that it has opened
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "synchronize", refuse)
    device = Refusing(known)
    with pytest.raises(ResourceError, match=r"exclusive-process mode.*nvidia-smi -c DEFAULT"):
        build(tmp_path, device, llm_model=None)
    assert any(isinstance(job, jobs.ProfileModel) for job in device.jobs) != known
    assert build(tmp_path, Device(matmul_then_scan), llm_model=None).stitch.replacements


@pytest.mark.gpu
def test_a_gpu_that_these_tests_share_with_workers_is_not_exclusive():
    assert not exclusive.is_exclusive(0) and environment(CUDA).arch.startswith("sm_")


def test_untimed_steps_share_the_gpu_only_while_its_memory_has_room(tmp_path, monkeypatch):
    monkeypatch.setenv("KOPT_LOCK_DIR", str(tmp_path))
    lock, free, alone = DeviceLock("GPU-1"), iter([2**30, 2**30, 2**21, 2**21, 2**30]), []
    monkeypatch.setattr(device, "lock_for", lambda _: lock)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: None)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 2**33)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: 2**33 + 2**20)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (next(free), 2**36))
    with lock.held():
        with device.UntimedSteps(CUDA).running() as after_step:
            for _ in range(6):
                alone.append(lock.is_held)
                after_step()
        assert alone == [True, True, False, False, True, True] and lock.is_held
