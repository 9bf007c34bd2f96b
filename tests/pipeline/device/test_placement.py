"""`--devices` and `--ray` on pretend GPUs. tests/workers/test_ray.py has a real cluster."""

import asyncio
import functools
import os
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import pretend
import pytest
from msgspec import structs
from pretend import GPU
from worker_jobs import Pid, Script, Surroundings, is_dead

import kopt
from kopt.capture.schema import Settings, Target
from kopt.errors import ResourceError, UsageError
from kopt.options import Options
from kopt.pipeline.build import run_stages
from kopt.pipeline.device import jobs, placement
from kopt.pipeline.device.schema import RegionInputs
from kopt.pipeline.session.session import Session
from kopt.workers.job import JobFailed
from kopt.workers.ray import actor, cluster
from kopt.workers.ray.connection import Connection
from kopt.workers.ray.driver import RayNode, Release, Reserve

OTHER = structs.replace(GPU, name="Other GPU")
CPU = structs.replace(GPU, device="cpu", name="CPU", arch="x86_64")


@pytest.fixture(autouse=True)
def quick_workers(monkeypatch):
    monkeypatch.setattr(placement, "_PRELOAD", ())
    monkeypatch.setattr(actor, "_GRACE_SECONDS", 0)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def trial_of(*files, index=0):
    region = RegionInputs(Target(GPU, index), Settings({}, 0, None), pretend.Device().graph, files)
    return jobs.TryCandidate(region, pretend.source(2.0))


def spread_for(folder, warnings=None, **options):
    progress = SimpleNamespace(say=print, warn=print if warnings is None else warnings.append)
    return placement.spread_for(Options(**options), folder, progress)


def on_gpus(folder, devices, visible, model=GPU, work=lambda spread: asyncio.sleep(0)):
    async def main():
        async with spread_for(folder, devices=devices, workers=1) as spread:
            await spread.find(lambda job: asyncio.sleep(0, visible))
            await spread.choose(Target(model, 0))
            return await work(spread)

    return asyncio.run(main())


@pytest.mark.parametrize(("mask", "expected"), [(None, ["2", "0"]), ("7, GPU-b,GPU-c", ["GPU-c", "7"])])
def test_each_gpu_has_workers_that_see_it_alone(tmp_path, monkeypatch, mask, expected):
    if mask:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    twice = lambda spread: asyncio.gather(spread.run(Surroundings()), spread.run(Surroundings()))  # noqa: E731
    found = on_gpus(tmp_path, (0, 2, 2), (GPU, OTHER, GPU), work=twice)
    assert [env["CUDA_VISIBLE_DEVICES"] for env, _, _ in found] == expected


def test_a_moved_job_runs_on_its_workers_only_gpu():
    assert trial_of("a", index=3).moved(["b"]) == trial_of("b")


@pytest.mark.parametrize(
    ("devices", "model", "words"),
    [
        ((0, 2), GPU, "names GPU 2, and torch sees 0: Pretend GPU, 1: Other GPU under CUDA_VISIBLE_DEVICES='2,3'"),
        ((0, 1), GPU, r"GPU 1 is Other GPU \(sm_90\), and the model's is Pretend GPU"),
        ((0,), CPU, "the model is on the CPU"),
    ],
)
def test_an_absent_or_unlike_gpu_is_refused(tmp_path, monkeypatch, devices, model, words):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    with pytest.raises(UsageError, match=words):
        on_gpus(tmp_path, devices, (GPU, OTHER), model)


def test_a_slice_of_the_models_kind_of_gpu_is_refused(tmp_path):
    whole, part = (structs.replace(GPU, multiprocessors=count) for count in (132, 60))
    with pytest.raises(UsageError, match=r"GPU 1 is .*, 60 multiprocessors\), and the model's is .*, 132 mult"):
        on_gpus(tmp_path, (0, 1), (whole, part), whole)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"devices": [99]}, "names GPU 99"),
        ({"devices": [0], "ray": "auto"}, "one of them"),
        ({"ray": "local"}, "HOST:PORT"),
    ],
)
def test_a_build_refuses_before_it_runs_the_model(tmp_path, options, words):
    with pytest.raises(UsageError, match=words):
        kopt.build(lambda: pytest.fail("it ran"), (), tmp_path / "model.kopt", work_dir=tmp_path, **options)


@pytest.mark.parametrize("address", ["local", "127.0.0.1", "http://127.0.0.1:1", "127.0.0.1:99999", "127.0.0.1:1/x"])
def test_a_malformed_address_is_refused(tmp_path, address):
    with pytest.raises(UsageError, match="not a Ray address"):
        Connection(address, tmp_path)


def test_a_missing_extra_and_a_closed_port_are_named(tmp_path, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        connection = Connection(f"127.0.0.1:{closed.getsockname()[1]}", tmp_path)
        monkeypatch.setitem(sys.modules, "ray", None)
        with pytest.raises(UsageError, match=r"kopt-sdk\[ray\]"):
            asyncio.run(connection.open())
        monkeypatch.setitem(sys.modules, "ray", os)
        with pytest.raises(ResourceError, match=r"Nothing answers at .*: Connection refused"):
            asyncio.run(connection.open())


class Machine:
    """A node with pretend GPUs. `fate` is what happens to it during its first trial."""

    def __init__(self, *gpus, fate=None, variables=None):
        self.gpus, self.fate, self.variables = gpus, fate, variables or {}
        self.state, self.sent, self.tried = "up", 0, []

    def start(self, order):
        self.actor = actor.NodeActor(order.options, order.node.cpus, order.gpus)
        for gpu, pool in zip(self.gpus, self.actor._pools, strict=True):
            pool.run = functools.partial(self.run, gpu, pool.run)

    async def run(self, gpu, really, job, affinity):
        if isinstance(job, jobs.DescribeDevice):
            return gpu, {name: os.environ.get(name, "unset") for name in job.variables} | self.variables
        if not isinstance(job, jobs.TryCandidate):
            return await really(job, affinity)
        self.tried.append([Path(path).read_bytes() for path in job.region.files])
        self.files, self.state = job.region.files, self.fate or "up"
        if self.fate == "full":
            raise OSError(28, "No space left on device")
        return await pretend.Device().run(job)


class Stored:
    """A file in Ray's object store."""

    def __init__(self, path, reader):
        self.content, self.reader = Path(path).read_bytes(), reader

    def __await__(self):
        self.reader.sent += len(self.content)
        return asyncio.sleep(0, self.content).__await__()


class PretendRay:
    """Stands in for the connection, the driver and Ray. The actors are real."""

    def __init__(self, machines):
        self.machines = machines

    async def open(self):
        pass

    close = open

    async def list_nodes(self):
        return [RayNode(name, name, 1, len(machine.gpus)) for name, machine in self.machines.items()]

    async def send(self, order):
        machine = self.machines[order.node.id]
        if isinstance(order, Reserve):
            machine.start(order)
            return actor.Outcome()
        if isinstance(order, Release):
            return await machine.actor.close()
        files = {path: Stored(path, machine) for path in order.files}
        outcome = await machine.actor.run(order.device, order.request, files, order.affinity)
        return actor.Outcome(node_failure="it went down") if machine.state == "down" else outcome


@pytest.fixture
def make_cluster(tmp_path, monkeypatch):
    def make(warnings, **machines):
        monkeypatch.setattr(cluster, "Connection", lambda *_: PretendRay(machines))
        return spread_for(tmp_path, warnings, ray="auto", job_timeout=1)

    return make


def on_cluster(spread, work):
    async def main():
        async with spread:
            await spread.choose(Target(GPU, 0))
            return await work(spread)

    return asyncio.run(main())


def test_a_tensor_travels_once_a_node_and_is_gone_afterwards(tmp_path, make_cluster):
    contents = [b"", b"12345678", b"abcdefghij"]
    for i, content in enumerate(contents):
        (tmp_path / str(i)).write_bytes(content)
    job = trial_of(*(str(tmp_path / str(i)) for i in range(3)))
    machine = Machine(GPU, GPU)
    on_cluster(make_cluster([], a=machine), lambda spread: asyncio.gather(*(spread.run(job) for _ in range(5))))
    assert (machine.sent, machine.tried) == (18, [contents] * 5)
    assert not any(map(os.path.exists, machine.files))


def test_unlike_nodes_are_named_and_get_nothing(make_cluster):
    unlike = {
        "it has no free GPU": Machine(),
        "the device is Other GPU (sm_90) there and Pretend GPU (sm_90) here": Machine(OTHER),
        "torch is 2.11.1 there and 2.11.0 here": Machine(structs.replace(GPU, torch="2.11.1")),
        "Triton is 3.7.0 there": Machine(structs.replace(GPU, triton="3.7.0")),
        "the flag matmul is tf32 there": Machine(structs.replace(GPU, precision={"matmul": "tf32"})),
        "NVIDIA_TF32_OVERRIDE is 7 there": Machine(GPU, variables={"NVIDIA_TF32_OVERRIDE": "7"}),
    }
    machines = {f"n{i}": machine for i, machine in enumerate(unlike.values())}
    expected = [f"Node n{i} (n{i}) is not used: {words}" for i, words in enumerate(unlike)]
    warnings = []
    with pytest.raises(ResourceError, match="has no usable node") as error:
        on_cluster(make_cluster(warnings, **machines), None)
    assert all(words in str(error.value) for words in expected)
    assert not warnings
    spread = make_cluster(warnings, mixed=(mixed := Machine(OTHER, GPU)), **machines)
    on_cluster(spread, lambda spread: asyncio.gather(*(spread.run(trial_of()) for _ in range(8))))
    assert all(words in " ".join(warnings) for words in [*expected, "GPU 0 of node mixed"])
    assert len(mixed.tried) == 8


def test_a_crash_or_a_hang_on_a_node_is_the_jobs_own_and_costs_a_worker(make_cluster):
    async def work(spread):
        for code, cause in ("os.abort()", "crash"), ("time.sleep(60)", "timeout"):
            with pytest.raises(JobFailed) as failed:
                await spread.run(Script(code))
            assert (failed.value.cause, failed.value.stage) == (cause, "scripting")
        return await spread.run(Pid())

    assert is_dead(on_cluster(make_cluster(warnings := [], a=Machine(GPU)), work))
    assert not warnings


@pytest.mark.parametrize("fate", ["down", "full"])
def test_a_lost_nodes_job_runs_elsewhere(make_cluster, fate):
    doomed, warnings = Machine(GPU, GPU, GPU, fate=fate), []
    spread = make_cluster(warnings, a=doomed, b=(sound := Machine(GPU)))
    trials = on_cluster(spread, lambda spread: asyncio.gather(*(spread.run(trial_of()) for _ in range(6))))
    assert doomed.tried
    assert len(sound.tried) == 6
    assert not any(trial.failure for trial in trials)
    assert [warning.partition(":")[0] for warning in warnings] == ["Node a (a) was lost"]


def test_one_job_cannot_take_down_the_whole_cluster(make_cluster):
    machines = {name: Machine(GPU, fate="down") for name in "abcde"}
    with pytest.raises(ResourceError, match="One job lost 3 nodes"):
        on_cluster(make_cluster([], **machines), lambda spread: spread.run(trial_of()))
    assert sum(machine.state == "up" for machine in machines.values()) == 2


class Exporting(pretend.Device):
    def ExportTensors(self, job):
        for path in job.files.values():
            Path(path).write_bytes(b"tensor")


def test_losing_the_last_node_blames_no_candidate_and_the_build_resumes(tmp_path, monkeypatch, make_cluster):
    def build(folder, spread):
        async def work(session):
            async with spread:
                return await run_stages(session)

        monkeypatch.setattr(pretend, "Session", functools.partial(Session, spread=spread))
        return pretend.in_session(work, folder, Exporting(pretend.matmul_then_scan))

    local = pretend.build(tmp_path / "local", pretend.Device(pretend.matmul_then_scan), llm_model=None)
    with pytest.raises(ResourceError, match=r"no usable node left\. Node a \(a\) was lost: it went down"):
        build(tmp_path, make_cluster([], a=Machine(GPU, fate="down")))
    assert '"kind":"trial"' not in (tmp_path / "journal/journal.jsonl").read_text()
    assert local.stitch.replacements
    assert build(tmp_path, make_cluster([], a=Machine(GPU))).stitch == local.stitch
