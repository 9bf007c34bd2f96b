"""Folding a long source for a prompt, and completing one that calls functions by name."""

import asyncio
import re

import pytest
import torch
from pretend import GPU, ScriptedLlm
from proposals import H100, Case
from scripted_server import call

from kopt.agents.brief import Brief
from kopt.agents.endpoint.chat import Question, Slot
from kopt.agents.endpoint.replies import Completion, to_reply
from kopt.agents.prompting import count_tokens
from kopt.agents.roles import writers
from kopt.agents.sources import by_name, folded, linked, prefixed
from kopt.bundle.allowlist import check_source
from kopt.bundle.schema import GateResult
from kopt.gates.candidate import Candidate
from kopt.gates.trial import Trial
from kopt.graph.replacement import LoadedReplacement

SOURCE = """import math

SCALE = 2


def far(x):
    '''The furthest from `run`.'''
    return math.floor(x) + math.floor(x) + math.floor(x) - math.floor(x) - math.floor(x)


def near(x, far_away=0):
    return SCALE * far(x) + far_away + far_away + far_away + far_away + far_away


def unused(x):
    return x


def run(x):
    return near(x)
"""


def result(source, name="run"):
    exec(source, module := {})
    return module[name](2.5)


@pytest.fixture(scope="module")
def attention():
    tensors = [torch.randn(1, 2, 32, 16, dtype=torch.float16) for _ in range(3)]
    return Case("flash_attention", lambda q, k, v: (q @ k.mT).softmax(-1) @ v, tensors, where=H100)


def test_what_is_never_reached_goes_first_and_then_what_is_furthest():
    size = count_tokens(SOURCE)
    assert folded(SOURCE, size) == SOURCE
    assert "unused" not in folded(SOURCE, size - 1) and "folded" not in folded(SOURCE, size - 1)
    short = folded(SOURCE, size - 20)
    assert "`run`.'''\n    ...  # folded" in short and "SCALE * far(x)" in short
    assert "math.floor" in folded(SOURCE, size - 20, wanted=["far"])


@pytest.mark.parametrize("tokens", [0, 60, 90])
def test_a_folded_source_that_is_sent_back_is_whole_again(tokens):
    assert result(linked(folded(SOURCE, tokens), by_name([SOURCE]))) == 4


def test_a_sources_own_definitions_win_and_its_locals_borrow_nothing():
    source = "SCALE = 5\n\ndef run(unused):\n    return near(unused)\n"
    assert result(whole := linked(source, by_name([SOURCE]))) == 10 and "def unused" not in whole


@pytest.mark.parametrize("source", [SOURCE, "def run(:", "\ud800", "(" * 500])
def test_a_source_that_is_whole_or_broken_is_left_alone(source):
    assert linked(source, by_name([SOURCE])) == source


def test_two_sources_can_be_called_from_a_third():
    library = by_name([prefixed(SOURCE, "a_"), prefixed(SOURCE.replace("= 2", "= 3"), "b_")])
    assert result(linked("def run(x):\n    return a_run(x) * 10 + b_run(x)", library)) == 46


def test_a_rules_kernel_runs_under_its_prefix(attention):
    library = by_name([prefixed(attention.proposal.source, "part0_")])
    source = linked(f"def run(*data):\n    return part0_run(*data, **{attention.configs[0]})\n", library)
    check_source(source)
    assert LoadedReplacement(source).run(attention.data, ())[0].flatten().equal(attention.run().flatten())


def test_an_executor_reads_and_edits_a_kernel_that_is_longer_than_its_prompt(attention):
    source, asked = attention.proposal.source, []

    class Llm:
        async def ask(self, slot, messages, tools, schema):
            asked.append("\n".join(message["content"] or "" for message in messages))
            hidden = re.findall(r"def (\w+)\((?:(?!\ndef ).)*?# folded", asked[0], re.DOTALL)[0]
            if len(asked) == 1:
                reply = call("read", {"names": [hidden]})
            else:
                text = by_name([source])[hidden].text.strip()
                assert text in asked[-1]
                reply = call("submit", {"edits": [{"old": text, "new": f"{text}  # changed"}]})
            return to_reply(Completion(reply.message, False, 1, 1), Question(messages, tuple(tools)))

    class Passing:
        async def try_source(self, region, text, origin, summary):
            return Candidate(region, text, origin, summary, Trial(()))

    brief = Brief(attention.region, GPU, 1.0, 0.5, False, (), "")
    writer = writers.executor(Llm(), Slot("executor", "r"), brief, source, "Go.")
    assert asyncio.run(writer.write(Passing(), attempts=1)).source.replace("  # changed", "") == source
    assert count_tokens(source) > 12_000 > max(map(count_tokens, asked)) and "cut to fit" not in asked[0]


def test_what_is_borrowed_comes_after_the_sources_own_constants_that_it_needs():
    old = "BLOCK = 2\nTILE = BLOCK * 2\n\ndef scaled(x, by=BLOCK):\n    return x * by\n"
    new = "BASE = 4\nBLOCK = BASE * 2\nMORE = TILE + 1\n\ndef run(x):\n    return scaled(x) + MORE\n"
    assert result(linked(new, by_name([old]))) == 37


def test_an_entry_point_that_is_left_folded_is_the_old_one():
    assert result(linked("SCALE = 5\n\ndef run(x):\n    ...\n", by_name([SOURCE]))) == 10


@pytest.mark.parametrize("first", ["def run(x:\n", "def run(x):\n    return x\n"])
def test_a_failed_attempt_takes_no_function_away_from_the_next(attention, first):
    class Failing:
        async def try_source(self, region, text, origin, summary):
            return Candidate(region, text, origin, summary, Trial((GateResult("static", "failed", "No."),)))

    llm = ScriptedLlm({"source": first}, {"source": "def run(x):\n    return near(x)\n"})
    brief = Brief(attention.region, GPU, 1.0, 0.5, False, (), "")
    writer = writers.executor(llm, Slot("executor", "r"), brief, SOURCE, "Go.")
    asyncio.run(writer.write(Failing(), attempts=2))
    assert result(writer.attempts[-1].source) == 4
