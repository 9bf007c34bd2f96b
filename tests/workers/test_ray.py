"""A real Ray cluster on loopback. `python -m benchmarks.reliability.scale` runs whole builds on one."""

import asyncio
import importlib.util
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from worker_jobs import Pid, Script, Surroundings, is_dead, until

import kopt
from benchmarks.reliability.loopback import ENV, loopback
from kopt.capture import tensor_files
from kopt.capture.schema import Settings, Target
from kopt.errors import ResourceError
from kopt.graph.environment import environment
from kopt.graph.trace import trace_function
from kopt.options import Options
from kopt.pipeline.device import jobs
from kopt.pipeline.device.placement import spread_for
from kopt.pipeline.device.schema import RegionInputs
from kopt.workers.pool import PoolOptions
from kopt.workers.ray.cluster import Cluster

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")

HANG_ON_SECOND = """
if os.environ["KOPT_NODE"] == "second":
    Path({path!r} + ".part").write_text(str(os.getpid()))
    os.rename({path!r} + ".part", {path!r})
    time.sleep(600)
"""


@pytest.fixture
def nodes(tmp_path, monkeypatch):
    for name, value in (ENV | {"KOPT_API_KEY": "the-llm-key", "KOPT_LOCK_DIR": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    with loopback() as nodes:
        yield nodes


def add(nodes, name, gpus=0, path=sys.path):
    nodes.add(name, gpus=gpus, env={"PYTHONPATH": os.pathsep.join(path), "HUB_TOKEN": "the-nodes-token"})


def on_cluster(nodes, folder, work, gpus=False):
    """The result of `work`, which starts once every node is ready or refused, and the warnings."""
    said, warned = [], []

    async def main():
        progress = SimpleNamespace(say=said.append, warn=warned.append)
        async with Cluster(nodes.address, PoolOptions(1, 600), folder, progress) as cluster:
            await cluster.join()
            await cluster.reserve(gpus, lambda run: asyncio.sleep(0, ""))
            while sum("takes jobs" in line for line in said) + len(warned) < len(nodes.nodes):
                await asyncio.sleep(0.05)
            return await work(cluster)

    return asyncio.run(asyncio.wait_for(main(), 600)), warned


def test_jobs_run_on_the_nodes_without_credentials_and_outlive_one(tmp_path, nodes):
    x, target = torch.arange(8.0), Target(environment(torch.device("cpu")), 0)
    tensor_files.write(tensor_files.raw_bytes(x), file := str(tmp_path / "x"))
    region = RegionInputs(target, Settings({}, 0, None), trace_function(torch.neg, [x]), (file,))
    said, warned, hung = [], [], tmp_path / "hung"

    async def main():
        progress = SimpleNamespace(say=said.append, warn=warned.append)
        async with spread_for(Options(ray=nodes.address), tmp_path, progress) as cluster:
            await cluster.find(None)
            await cluster.choose(target)
            while sum("takes jobs" in line for line in said) + len(warned) < 2:
                await asyncio.sleep(0.05)
            found = [env for env, _, _ in await asyncio.gather(*(cluster.run(Surroundings()) for _ in range(2)))]
            assert {env["KOPT_NODE"] for env in found} == {"head", "second"}
            assert not {"the-llm-key", "the-nodes-token"} & {value for env in found for value in env.values()}

            both = asyncio.gather(*(cluster.run(Script(HANG_ON_SECOND.format(path=str(hung)))) for _ in range(2)))
            await asyncio.to_thread(until, hung.exists)
            nodes.kill("second")
            survivor, again = await both
            assert survivor == again != int(hung.read_text())

            # It gets as far as running on the tensor, and stops short of Inductor, which takes long.
            trial = await cluster.run(jobs.TryCandidate(region, "def run(x):\n    return x[:2]\n"))
            assert "a view of one" in trial.failure.detail
            assert nodes.tensors("head") == [x.nbytes]
            return survivor

    add(nodes, "head")
    add(nodes, "second")
    survivor = asyncio.run(asyncio.wait_for(main(), 600))
    until(lambda: is_dead(survivor) and is_dead(int(hung.read_text())) and not nodes.tensors("head"))
    (warning,) = warned
    assert warning.startswith("Node second")
    assert "was lost" in warning


def test_each_gpu_has_workers_that_see_it_alone(tmp_path, nodes):
    add(nodes, "head", gpus=2)
    add(nodes, "second")
    twice = lambda cluster: asyncio.gather(cluster.run(Surroundings()), cluster.run(Surroundings()))  # noqa: E731
    found, (warning,) = on_cluster(nodes, tmp_path, twice, gpus=True)
    assert {env["CUDA_VISIBLE_DEVICES"] for env, _, _ in found} == {"0", "1"}
    assert warning.endswith("is not used: it has no free GPU.")


def test_ray_restarts_a_dead_actor_and_repeats_its_job(tmp_path, nodes):
    add(nodes, "head")
    mark = str(tmp_path / "killed")
    job = Script(f"if not os.path.exists({mark!r}): os.mkdir({mark!r}); os.kill(os.getppid(), 9); time.sleep(60)")
    assert on_cluster(nodes, tmp_path, lambda cluster: cluster.run(job))[1] == [] and os.path.exists(mark)


def test_a_node_with_other_code_or_with_none_is_named(tmp_path, nodes):
    shutil.copytree(Path(kopt.__file__).parent, tmp_path / "edited/kopt")
    (tmp_path / "edited/kopt/extra.py").write_text("EXTRA = 1")
    (tmp_path / "absent").mkdir()
    (tmp_path / "absent/kopt.py").write_text("raise ModuleNotFoundError('No module named kopt')")
    add(nodes, "head")
    for name in "edited", "absent":
        add(nodes, name, path=[str(tmp_path / name), *sys.path])
    absent, edited = sorted(on_cluster(nodes, tmp_path, lambda cluster: cluster.run(Pid()))[1])
    assert "No module named kopt" in absent and f"kopt is {kopt.__version__} (code" in edited


def test_the_job_of_a_frozen_node_runs_elsewhere(tmp_path, nodes):
    add(nodes, "head")
    add(nodes, "second")

    async def work(cluster):
        nodes.freeze("second")
        return await asyncio.gather(cluster.run(Pid()), cluster.run(Pid()))

    (first, second), (warning,) = on_cluster(nodes, tmp_path, work)
    assert first == second and warning.startswith("Node second") and "was lost" in warning


def test_a_lost_head_is_an_error_and_does_not_end_this_process(tmp_path, nodes):
    add(nodes, "head")

    async def work(cluster):
        nodes.kill("head")
        await cluster.run(Pid())

    with pytest.raises(ResourceError, match="journal"):
        on_cluster(nodes, tmp_path, work)
