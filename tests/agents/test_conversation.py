"""The tool loop gets a call out of any answer, and always ends."""

import asyncio

import pytest
from pretend import ScriptedLlm

from kopt.agents.conversation import PROMPT_TOKENS, Conversation
from kopt.agents.endpoint.chat import ContextOverflow, Slot, Unanswered
from kopt.agents.prompting import count_tokens
from kopt.agents.roles.writers import SUBMIT

CODE = "CONFIGS = [{}]\ndef run(x):\n    return f({})\n"


def talk(llm, opening="task"):
    return Conversation(llm, Slot("test", "region"), "system", lambda room: opening)


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        (f"Here:\n```python\n{CODE}```\nUse:\n```\nrun(x)\n```", {"source": CODE}),
        ('I call {"name": "submit", "arguments": {"source": "s"}} now.', {"source": "s"}),
        (CODE, None),  # what lies between its braces is not the module
        ('{"other": 1}', None),
        ('so {"source": ' + "[" * 100_000 + "}", None),
        ("", None),
    ],
    ids=["fenced", "json", "unfenced", "unrelated", "nested", "empty"],
)
def test_prose_is_read_as_the_call_that_it_meant(text, arguments):
    (call,) = asyncio.run(talk(ScriptedLlm(text, text)).next_calls([SUBMIT]))
    assert (call.name, call.arguments) == ("submit", arguments)


def test_overflows_end_even_where_the_opening_cannot_be_cut():
    llm = ScriptedLlm(*[ContextOverflow("too long")] * 20)
    with pytest.raises(Unanswered, match="context is too small"):
        asyncio.run(talk(llm, "word " * 9000).next_calls([SUBMIT]))


def test_a_long_history_starts_again_with_what_was_last_said():
    llm = ScriptedLlm({"source": "x = 1\n" * 9000}, {"source": ""})
    conversation = talk(llm)
    (call,) = asyncio.run(conversation.next_calls([SUBMIT]))
    conversation.answer(call, "It failed.")
    asyncio.run(conversation.next_calls([SUBMIT]))
    _, opening = llm.asked[-1]
    assert opening["content"].endswith("It failed.") and count_tokens(opening["content"]) < PROMPT_TOKENS
    assert len(conversation.transcript) == 7
