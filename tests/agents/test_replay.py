"""Replays one conversation from a GPU build. Its assistant turns are model-written, and its verdicts are the GPU's.

model_written.json is one line of `kopt trajectories`: a kernel fails gate 2, the error goes back, and edits fix it.
"""

import asyncio
import json
import re
from pathlib import Path

import torch
from scripted_server import in_turn, reply, scripted_server

from kopt.agents.endpoint.chat import Slot
from kopt.agents.endpoint.llm import Llm
from kopt.agents.roles.writers import Writer
from kopt.bundle.schema import GateResult
from kopt.gates.candidate import Candidate
from kopt.gates.trial import Trial
from kopt.graph.cross_compile import cross_compile
from kopt.graph.replacement import LoadedReplacement
from kopt.options import Options
from kopt.pipeline.session.journal import Journal
from kopt.progress import Progress

RECORD = json.loads(Path(__file__).with_name("model_written.json").read_text())
TASK = RECORD["messages"][1]["content"]


class RecordedVerdicts:
    async def try_source(self, region, source, origin, summary):
        (verdict,) = [attempt for attempt in RECORD["attempts"] if attempt["source"] == source]
        failed = GateResult(verdict["gate"], "failed", verdict["detail"])
        trial = Trial((GateResult("region", "passed") if verdict["passed"] else failed,))
        return Candidate(region, source, origin, summary, trial)


def test_the_same_replies_make_the_same_sources_and_hear_the_same_feedback(tmp_path):
    turns = [reply(message) for message in RECORD["messages"] if message["role"] == "assistant"]
    parent = re.search(r"## The current replacement\n\n```python\n(.*?)```", TASK, re.DOTALL)

    async def replay(url, journal):
        async with Llm(Options(llm_model=RECORD["model"], llm_url=url), journal, "", Progress(True)) as llm:
            writer = Writer(llm, Slot(**RECORD["slot"]), lambda reader, latest, room: TASK, parent[1] if parent else "")
            return writer, await writer.write(RecordedVerdicts(), attempts=4)

    with scripted_server(in_turn(*turns)) as server, Journal(tmp_path) as journal:
        writer, passed = asyncio.run(replay(server.url, journal))
    assert [attempt.source for attempt in writer.attempts] == [attempt["source"] for attempt in RECORD["attempts"]]
    assert [bool(attempt.trial.failure) for attempt in writer.attempts] == [True, False]
    assert passed is writer.attempts[-1]
    assert writer.conversation.transcript[1:] == RECORD["messages"][1:]


def test_the_source_that_passed_is_still_allowed_and_compiles():
    def inputs(kind):
        shapes = re.findall(rf"# \w+: {kind}, float32(\[[\d, ]*\])", TASK)
        return [torch.empty(json.loads(shape), device="meta") for shape in shapes]

    kernels = cross_compile(LoadedReplacement(RECORD["attempts"][-1]["source"]), inputs("data"), inputs("weight"))
    assert kernels and all(kernel.asm["cubin"] for kernel in kernels)
