import asyncio
import threading

import pytest
from scripted_server import call, calls, fail, in_turn, say, scripted_server
from server_quirks import NEED_THE_TOOL_LOOP, OVERFLOWS, QUIRKS, dying_after

from kopt.agents.endpoint.budget import Budget
from kopt.agents.endpoint.chat import ContextOverflow, Reply, Slot, Stopped, Tool, Unanswered
from kopt.agents.endpoint.llm import Llm
from kopt.bundle.schema import LlmUse
from kopt.options import Options
from kopt.pipeline.session.journal import Journal
from kopt.progress import Progress

KEY = "sk-test-0123456789"
SLOT = Slot("planner", "abc")
LOOK, SUBMIT = Tool("look", "Look.", {"type": "object"}), Tool("submit", "Submit.", {"type": "object"})
START = [{"role": "system", "content": "You tune kernels."}, {"role": "user", "content": "Go."}]
SOURCE = 'def run(x):\n    return x  # "é"\n'
COSTS_100 = in_turn(say("OK", usage=(90, 10)))


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs `work(llm)` as one build would, always on the same journal, and returns its result and the Llm."""
    monkeypatch.setenv("KOPT_API_KEY", KEY)

    def run(url, work, scope="s", model="m", concurrency=4, **budgets):
        options = Options(llm_model=model, llm_url=url, concurrency=concurrency, **budgets)

        async def main():
            with Journal(tmp_path) as journal:
                async with Llm(options, journal, scope, Progress(True)) as llm:
                    return await work(llm), llm

        return asyncio.run(main())

    return run


def chains(*numbers):
    """Asks once in each chain, all at once. An exception is returned in place of a reply."""
    return lambda llm: asyncio.gather(
        *(llm.ask(Slot("planner", "abc", chain=number), START) for number in numbers), return_exceptions=True
    )


def kinds(outcomes):
    return [type(outcome) for outcome in outcomes]


def look_twice_then_submit(request):
    results = [message["content"] for message in request.messages if message["role"] == "tool"]
    if request.schema or "Seen b" in results:
        return call("submit", {"source": SOURCE})
    return calls(("look", {"at": "a"}), ("look", {"at": "b"}))


async def converse(llm):
    """A small tool loop, which turns to the schema when it gets no call."""
    messages, made, schema = list(START), [], None
    for _ in range(4):
        reply = await llm.ask(SLOT, messages, [LOOK, SUBMIT], schema)
        made += [(each.name, each.arguments) for each in reply.calls]
        if ("submit", {"source": SOURCE}) in made or SOURCE in reply.text:
            return made
        results = [
            {"role": "tool", "tool_call_id": each.id, "content": f"Seen {(each.arguments or {}).get('at')}"}
            for each in reply.calls
        ]
        messages += [reply.message, *(results or [{"role": "user", "content": "Submit."}])]
        schema = None if results else SUBMIT
    raise AssertionError(f"Nothing was submitted: {messages}")


@pytest.mark.parametrize("quirk", QUIRKS)
def test_a_conversation_survives_each_quirk_and_replays_with_no_endpoint(run, quirk):
    with scripted_server(QUIRKS[quirk](look_twice_then_submit)) as server:
        made, live = run(server.url, converse)
    if quirk not in NEED_THE_TOOL_LOOP:
        assert made == [("look", {"at": "a"}), ("look", {"at": "b"}), ("submit", {"source": SOURCE})]
    again, replay = run(None, converse)
    assert (again, replay.usage, replay.stopped) == (made, live.usage, None)


def test_a_schema_is_sent_in_place_of_tools_and_the_history_of_calls_becomes_text(run):
    async def work(llm):
        first = await llm.ask(SLOT, START, [LOOK])
        results = [{"role": "tool", "tool_call_id": each.id, "content": "Seen"} for each in first.calls]
        return await llm.ask(SLOT, [*START, first.message, *results], [LOOK], schema=SUBMIT)

    with scripted_server(look_twice_then_submit) as server:
        reply, _ = run(server.url, work)
    request = server.requests[-1]
    assert (request.schema, request.tools) == ("submit", [])
    assert [message["role"] for message in request.messages] == ["system", "user", "assistant", "user"]
    assert [(each.name, each.arguments) for each in reply.calls] == [("submit", {"source": SOURCE})]


def test_scope_model_slot_messages_and_tools_each_make_a_question_new(run):
    with scripted_server(COSTS_100) as server:
        for options in ({}, {}, {"scope": "other"}, {"model": "other"}, {"llm_options": {"seed": 1}}):
            run(server.url, chains(0, 0), **options)
        assert len(server.requests) == 4
        for question in ([START[1:]], [START, [LOOK]], [START, [SUBMIT]], [START, (), SUBMIT]):
            run(server.url, lambda llm, question=question: llm.ask(SLOT, *question))
        run(server.url + "/", chains(0, 1), concurrency=1, max_tokens=10**6)
    assert len(server.requests) == 9


def test_usage_counts_each_reply_once_whether_new_or_journalled(run):
    with scripted_server(in_turn(say("a", usage=(70, 5)), say("b", usage=(20, 3)))) as server:
        run(server.url, chains(0))
        _, llm = run(server.url, chains(0, 0, 1, 1))
    assert llm.usage == LlmUse("m", calls=2, prompt_tokens=90, completion_tokens=8, largest_prompt_tokens=70)


@pytest.mark.parametrize(
    ("failure", "kind"), [(OVERFLOWS["openai"], ContextOverflow), (fail(400, "Content filtered"), Unanswered)]
)
def test_a_refusal_concerns_one_question_and_is_replayed(run, failure, kind):
    with scripted_server(in_turn(say("OK"), failure, say("OK"))) as server:
        live, _ = run(server.url, chains(0, 1, 2), concurrency=1)
    replayed, llm = run(None, chains(0, 1, 2))
    assert kinds(live) == kinds(replayed) == [Reply, kind, Reply]
    assert (str(replayed[1]), llm.stopped) == (str(live[1]), None)


def test_requests_overlap_up_to_the_concurrency(run):
    together, inside, peaks = threading.Barrier(3, timeout=30), [], []

    def handler(request):
        inside.append(None)
        peaks.append(len(inside))
        together.wait()
        inside.pop()
        return say("OK")

    with scripted_server(handler) as server:
        run(server.url, chains(*range(9)), concurrency=3)
    assert max(peaks) == 3


@pytest.mark.parametrize("status", [401, 503])
def test_a_dead_endpoint_warns_once_and_the_next_build_goes_on(run, capsys, status):
    with scripted_server(dying_after(1, COSTS_100, status)) as server:
        outcomes, llm = run(server.url, chains(0, 1, 2, 3, 0), concurrency=1)
    assert kinds(outcomes) == [Reply, Stopped, Stopped, Stopped, Reply]
    assert llm.stopped == f"the endpoint stopped answering (HTTP {status})"
    assert capsys.readouterr().err.count("Warning") == 1
    with scripted_server(COSTS_100) as server:
        assert kinds(run(server.url, chains(0, 1, 2, 3))[0]) == [Reply] * 4
    assert len(server.requests) == 3


def test_a_replay_that_meets_a_new_question_stops(run, capsys):
    outcomes, llm = run(None, chains(0))
    assert (kinds(outcomes), str(outcomes[0])) == ([Stopped], llm.stopped)
    assert "no reply in the journal" in capsys.readouterr().err


def test_the_token_budget_stops_a_replay_at_the_same_questions_and_a_larger_one_goes_on(run):
    with scripted_server(COSTS_100) as server:
        outcomes, live = run(server.url, chains(0, 1, 2), concurrency=1, max_tokens=200)
        assert kinds(outcomes) == [Reply, Reply, Stopped]
        outcomes, replay = run(server.url, chains(2, 1, 0), max_tokens=200)
        assert kinds(outcomes) == [Stopped, Reply, Reply]
        assert replay.stopped == live.stopped == "the budget of 200 tokens is spent"
        assert kinds(run(server.url, chains(0, 1, 2, 3), concurrency=1, max_tokens=201)[0]) == [Reply] * 3 + [Stopped]
        assert kinds(run(server.url, chains(0, 1, 2), max_tokens=1)[0]) == [Reply] * 3
    assert len(server.requests) == 3


def test_the_deadline_cuts_requests_in_flight_and_waiting_and_a_replay_stops_there_too(run):
    released = threading.Event()
    with scripted_server(lambda request: released.wait() and say("Late")) as server:
        outcomes, live = run(server.url, chains(0, 1), concurrency=1, max_time=0.2)
        released.set()
    replayed, replay = run(None, chains(0, 1), max_time=0.2)
    assert kinds(outcomes) == kinds(replayed) == [Stopped, Stopped]
    assert live.stopped == replay.stopped == "the budget of 0.2 seconds is spent"


def test_time_counts_from_the_making_of_the_budget():
    budget = Budget(None, 60, clock=iter([1000, 1045, 1059, 1060]).__next__)
    assert (budget.seconds_left(), budget.spent(), budget.spent()) == (15, None, "the budget of 60 seconds is spent")


def test_an_echoed_key_reaches_no_file_message_or_warning(run, tmp_path, capsys):
    with scripted_server(in_turn(call("look", {KEY: KEY}), say(KEY), fail(400, KEY), fail(401, KEY))) as server:
        outcomes, llm = run(server.url, chains(0, 1, 2, 3), concurrency=1)
    assert kinds(outcomes) == [Reply, Reply, Unanswered, Stopped]
    files = [path.read_text() for path in tmp_path.iterdir()]
    assert KEY not in repr([outcomes, llm.stopped, capsys.readouterr(), files])


def test_a_prompt_may_hold_what_a_compiler_printed(run):
    with scripted_server(COSTS_100) as server:
        run(server.url, lambda llm: llm.ask(SLOT, [{"role": "user", "content": "bad \udcff\0"}]))
    assert server.requests[0].text == "bad \ufffd\ufffd"


@pytest.mark.parametrize(("counted", "warnings"), [(4096, 1), (9000, 0)])
def test_a_server_that_drops_messages_silently_earns_one_warning(run, capsys, counted, warnings):
    async def work(llm):
        for letter in "ab":
            await llm.ask(SLOT, [{"role": "user", "content": letter * 36_000}])

    with scripted_server(in_turn(say("OK", usage=(counted, 1)))) as server:
        run(server.url, work)
    assert capsys.readouterr().err.count("dropping messages") == warnings
