"""Submitting sources and edits."""

import asyncio

import pytest
from pretend import ScriptedLlm

from kopt.agents.endpoint.chat import Slot
from kopt.agents.roles.writers import Writer
from kopt.bundle.schema import GateResult
from kopt.gates.candidate import Candidate
from kopt.gates.trial import Trial


class RefusesBad:
    async def try_source(self, region, source, origin, summary):
        gate = GateResult("region", "failed" if "bad" in source else "passed", "It is bad.")
        return Candidate(region, source, origin, summary, Trial((gate,)))


def write(*replies, start="", library=()):
    llm = ScriptedLlm(*replies)
    writer = Writer(llm, Slot("test", "region"), lambda reader, source, room: "task", start, library)
    return asyncio.run(writer.write(RefusesBad(), len(replies))), writer, llm.asked[-1][-1]["content"]


def edits(*pairs):
    return {"edits": [{"old": old, "new": new} for old, new in pairs]}


def test_an_edit_mends_the_source_that_failed_and_keeps_its_summary():
    attempt, _, told = write({"source": "a bad b", "summary": "mine"}, edits(("bad", "good")))
    assert (attempt.source, attempt.summary, told) == ("a good b", "mine", "It failed the region gate: It is bad.")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "no source to try"),
        ({"source": None, "edits": None}, "no source to try"),
        ({"source": ["x"]}, "do not fit"),
        (edits(("one", "1"), ("absent", "")), "edit 2 occurs 0 times"),
        (edits(("", "x")), "must occur once"),
        (edits(*[("one", "one")] * 201), "over 200 edits"),
    ],
)
def test_a_bad_call_is_explained_and_changes_nothing(arguments, words):
    attempt, writer, told = write(arguments, edits(("two", "2")), start="one two")
    assert words in told and attempt.source == "one 2" and len(writer.attempts) == 1


def test_a_writer_gives_up_with_its_last_failure():
    attempt, writer, _ = write({"source": "bad"}, {})
    assert attempt is None and writer.gave_up == "failed the region gate: It is bad."


def test_a_rewrite_calls_by_name_what_it_keeps_of_the_latest_source_and_the_library():
    start, library = "def kept():\n    return 1\n\ndef run():\n    return kept()\n", ["def lent():\n    return 20\n"]
    attempt, _, _ = write({"source": "def run():\n    return kept() + lent()"}, start=start, library=library)
    exec(attempt.source, module := {})
    assert module["run"]() == 21
