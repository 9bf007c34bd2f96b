"""Measuring the agents: a case waits for its replies over several runs, and its row says what they cost."""

import asyncio
import math

import msgspec
from bundles import sample_bundle
from msgspec import structs

from benchmarks.jsonl import read_rows
from benchmarks.report.agents import agents_section
from benchmarks.speed.measurement import Measurement, Setup
from benchmarks.speed.rows import Machine, Row, Times
from benchmarks.speed.runner import run_queue
from benchmarks.speed.schedule import GB, Size, Task
from benchmarks.speed.sets import DRAWN, Case
from kopt.bundle.schema import LlmUse
from kopt.bundle.writer import write_bundle
from kopt.errors import BatchPending
from kopt.spec import SpecRef

MACHINE, USE = Machine("A card", 16, "2.11", "3.6"), LlmUse("a model", 7, 1000, 234, 500)


def test_a_case_that_waits_for_replies_gets_no_row_and_keeps_its_journal(tmp_path):
    results, bundle = tmp_path / "results.jsonl", sample_bundle()

    class Pretending(Measurement):
        async def _python(self, step, module, *arguments):
            if step == "timing":
                return msgspec.json.encode(Times(2.0, 1.0, 2.0, (1, 3), 0))
            assert {"--rules=none", f"--llm-batch={tmp_path}/a.agents.batch"} <= set(arguments)
            if not self._work.exists():
                self._work.mkdir(parents=True)
                raise BatchPending("waits")
            built = structs.replace(bundle, build=structs.replace(bundle.build, llm=USE))
            write_bundle(built, arguments[arguments.index("-o") + 1])

    def run():
        queue = [Task(Case("a", "agents", SpecRef("model.py", "cuda")), Size(1, 1, 1, 1, 1, 1))]
        setup = Setup(MACHINE, tmp_path, tmp_path, 60, llm_model="a model")
        return asyncio.run(run_queue(queue, lambda task: Pretending(task, setup), results, 2, 80 * GB, math.inf))

    assert run() == ["a.agents"] and not results.exists()
    assert run() == [] and [(row.speedup, row.llm) for row in read_rows(results, Row)] == [(2, USE)]


def test_the_table_has_whole_levels_and_a_real_model_beside_the_rules_of_its_own_run():
    def row(problem, variant, speedup):
        times = Times(speedup, 1.0, speedup, (1, 9), 0)
        found = {"outcome": "optimised", "rules": ("a",), "times": times, "llm": USE, "machine": MACHINE}
        return Row(problem=problem, variant=variant, **found)

    drawn = [row(problem, "agents", 2.0**i) for i, problem in enumerate([*DRAWN[1], DRAWN[2][0]])]
    real = [row("swin", "bf16", 1.25), row("swin", "bf16-agents", 1.5), row("vae", "bf16-agents", 2.0)]
    text = agents_section({"a": [*drawn, *real], "b": [row("swin", "bf16", 3.0), row("vae", "bf16", 1.0)]})
    assert "| **Level 1, geomean** | 2.00x | The paper has 1.40x |" in text and "Level 2" not in text
    assert "| swin | 1.50x | 1.20x the rules' speed | 7 | 1,234 | a model |" in text and "vae" not in text
