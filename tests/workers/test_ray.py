"""A real Ray cluster on loopback. `python -m benchmarks.reliability.scale` runs whole builds on one."""

import asyncio
import importlib.util
import os
import sys

import pytest
import torch
from worker_jobs import Script, Surroundings, is_dead, until

from benchmarks.reliability.loopback import ENV, loopback
from kopt.capture import tensor_files
from kopt.capture.schema import Settings, Target
from kopt.graph.environment import environment
from kopt.graph.trace import trace_function
from kopt.options import Options
from kopt.pipeline.device import jobs
from kopt.pipeline.device.schema import RegionInputs
from kopt.workers.ray.cluster import Cluster

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")

HANG_ON_SECOND = """
if os.environ["KOPT_NODE"] == "second":
    Path({path!r} + ".part").write_text(str(os.getpid()))
    os.rename({path!r} + ".part", {path!r})
    time.sleep(600)
"""


def test_jobs_run_on_the_nodes_without_credentials_and_outlive_one(tmp_path, monkeypatch):
    for name, value in (ENV | {"KOPT_API_KEY": "the-llm-key", "KOPT_LOCK_DIR": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    x, target = torch.arange(8.0), Target(environment(torch.device("cpu")), 0)
    tensor_files.write(tensor_files.raw_bytes(x), file := str(tmp_path / "x"))
    region = RegionInputs(target, Settings({}, 0, None), trace_function(torch.neg, [x]), (file,))
    said, warned, hung = [], [], tmp_path / "hung"

    async def main(nodes):
        async with Cluster(Options(ray=nodes.address), tmp_path, said.append, warned.append) as cluster:
            await cluster.find(None)
            await cluster.enlist(target)
            while sum("takes candidates" in line for line in said) + len(warned) < 2:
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

    with loopback() as nodes:
        for name in "head", "second":
            nodes.add(name, env={"PYTHONPATH": os.pathsep.join(sys.path), "HUB_TOKEN": "the-nodes-token"})
        survivor = asyncio.run(asyncio.wait_for(main(nodes), 600))
        until(lambda: is_dead(survivor) and is_dead(int(hung.read_text())) and not nodes.tensors("head"))
    (warning,) = warned
    assert warning.startswith("Node second")
    assert "was lost" in warning
