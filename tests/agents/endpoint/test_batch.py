import asyncio
import json
import re

import pytest
from scripted_server import call, fail, in_turn, say, scripted_server
from server_quirks import OVERFLOWS

from kopt.agents.endpoint.batch import PLAIN, custom_id
from kopt.agents.endpoint.chat import ContextOverflow, Reply, Slot, Stopped, Tool, Unanswered
from kopt.agents.endpoint.llm import Llm
from kopt.errors import BatchPending, ResourceError
from kopt.options import Options
from kopt.pipeline.session.journal import Journal
from kopt.progress import Progress

SUBMIT = Tool("submit", "Submit.", {"type": "object"})
START = [{"role": "user", "content": "Go."}]


class Rounds:
    """One command run again and again on the same folders."""

    def __init__(self, root):
        self.root, self.folder = root, root / "batch"

    def ask(self, *chains, url=None, max_tokens=None, fields=(), **question):
        async def main():
            batch = None if url else str(self.folder)
            options = Options(
                llm_model="m", llm_url=url, llm_batch=batch, max_tokens=max_tokens, llm_options=dict(fields)
            )
            with Journal(self.root / "work") as journal:
                async with Llm(options, journal, "s", Progress(True)) as llm:
                    asked = [llm.ask(Slot("executor", "0123456789ab", 1, n, 3), START, **question) for n in chains]
                    self.outcomes = await asyncio.gather(*asked, return_exceptions=True)
                self.written = llm.flush()

        asyncio.run(main())
        return [type(outcome) for outcome in self.outcomes]

    @property
    def requests(self):
        return [json.loads(line) for line in (self.folder / "requests.jsonl").read_text().splitlines()]

    @property
    def ids(self):
        return [request["custom_id"] for request in self.requests]

    def answer(self, *lines, newline="\n", encoding="utf-8"):
        (self.folder / "results.jsonl").write_bytes(newline.join(lines).encode(encoding))


def result(id, response):
    fields = {"custom_id": id, "response": {"status_code": response.status, "body": response.body}, "error": None}
    return json.dumps(fields, ensure_ascii=False)


def error(id, code):
    return json.dumps({"custom_id": id, "response": None, "error": {"code": code, "message": "It failed."}})


@pytest.fixture
def rounds(tmp_path):
    return Rounds(tmp_path)


def test_pending_questions_are_written_once_each_in_a_fixed_order(rounds):
    assert rounds.ask(1, 0, 1, tools=[SUBMIT]) == [BatchPending] * 3
    first = rounds.requests
    assert rounds.written == len(first) == 2
    assert re.fullmatch("executor-01234567-i1-c0-p3-[0-9a-f]{16}", first[0]["custom_id"])
    assert (first[0]["method"], first[0]["url"]) == ("POST", "/v1/chat/completions")
    assert first[0]["body"].keys() == {"model", "messages", "tools"}
    rounds.ask(0, 1, tools=[SUBMIT])
    assert rounds.requests == first
    assert [path.name for path in rounds.folder.iterdir()] == ["requests.jsonl"]


def test_an_id_fits_any_provider():
    name = custom_id(Slot("é /" * 30, "r" * 64, 10**9, 10**9, 10**9), "f" * 64) + PLAIN
    assert re.fullmatch("[A-Za-z0-9_-]{1,64}", name)


def test_results_may_be_missing_repeated_unknown_and_in_any_order(rounds):
    rounds.ask(0, 1, 2)
    a, b, c = rounds.ids
    lines = [(c, fail(400)), (c, say("c")), ("unknown", fail(401)), (a, say("a")), (a, say("again")), (a, fail(500))]
    rounds.answer(*(result(*line) for line in lines))
    assert rounds.ask(0, 1, 2) == [Reply, BatchPending, Reply]
    assert ([reply.text for reply in rounds.outcomes[::2]], rounds.ids) == (["a", "c"], [b])
    rounds.answer(result(b, say("b")))
    assert rounds.ask(0, 1, 2) == [Reply] * 3
    assert (rounds.written, rounds.requests) == (0, [])


def test_results_not_yet_asked_for_outlive_their_file(rounds):
    rounds.ask(0, 1)
    rounds.answer(result(rounds.ids[0], say("a")), result(rounds.ids[1], OVERFLOWS["openai"]))
    rounds.ask()
    size = (rounds.root / "work/journal.jsonl").stat().st_size
    rounds.ask()
    assert (rounds.root / "work/journal.jsonl").stat().st_size == size
    rounds.answer()
    assert rounds.ask(0, 1) == [Reply, ContextOverflow]


def test_batch_and_live_replies_are_interchangeable(rounds):
    rounds.ask(0)
    rounds.answer(result(rounds.ids[0], say("batch")))
    rounds.ask()
    with scripted_server(in_turn(say("live"))) as server:
        rounds.ask(0, 1, url=server.url)
    rounds.ask(0, 1)
    assert [reply.text for reply in rounds.outcomes] == ["batch", "live"]


@pytest.mark.parametrize(
    ("make", "failure", "kind"),
    [
        (result, fail(429), BatchPending),
        (result, fail(500), BatchPending),
        (result, fail(200, {"choices": []}), BatchPending),
        (error, "batch_expired", BatchPending),
        (result, OVERFLOWS["anthropic"], ContextOverflow),
        (error, "context_length_exceeded", ContextOverflow),
        (result, fail(400), Unanswered),
        (result, fail(401), ResourceError),
        (result, fail(404), ResourceError),
        (error, "model_not_found", ResourceError),
    ],
)
def test_an_error_is_asked_again_unless_it_concerns_the_question(rounds, make, failure, kind):
    rounds.ask(0)
    [id] = rounds.ids
    rounds.answer(make(id, failure))
    assert rounds.ask(0) == [kind]
    again = not issubclass(kind, Unanswered)
    assert rounds.ids == [id] * again
    rounds.answer(result(id, say("OK")))
    assert rounds.ask(0) == [Reply if again else kind]


@pytest.mark.parametrize(
    ("question", "field", "words"),
    [({"tools": [SUBMIT]}, "tools", "m does not support tools"), ({"schema": SUBMIT}, "response_format", "No.")],
)
def test_a_refused_feature_is_left_out_from_then_on(rounds, question, field, words):
    rounds.ask(0, **question)
    assert field in rounds.requests[0]["body"]
    rounds.answer(result(rounds.ids[0], fail(400, words)))
    for _ in range(2):
        assert rounds.ask(0, 1, **question) == [BatchPending] * 2
        assert [field in request["body"] for request in rounds.requests] == [False, False]
    written = say('<tool_call>{"name": "submit", "arguments": {"a": 1}}</tool_call>')
    rounds.answer(result(rounds.ids[0], written), result(rounds.ids[1], fail(400, words)))
    assert rounds.ask(0, 1, **question) == [Reply, Unanswered]
    assert rounds.outcomes[0].calls[0].arguments == {"a": 1}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_malformed_line_is_named_and_loses_nothing_else(rounds, capsys, encoding):
    rounds.ask(0, 1)
    a, b = rounds.ids
    bad = ['{"custom_id": "cut', "[]", "[" * 100_000, f'{{"custom_id": "{b}"}}', '{"custom_id": "x", "response": 1}']
    lines = [result(a, say("é\u2028")), "", *bad, result(b, call("submit", {}))]
    rounds.answer(*lines, newline="\r\n", encoding=encoding)
    assert rounds.ask(0, 1) == [Reply, Reply]
    assert rounds.outcomes[0].text == "é\u2028"
    assert re.findall(r"Line (\d+) of", capsys.readouterr().err) == list("34567")


def test_a_spent_budget_serves_what_was_paid_for_and_asks_no_more(rounds):
    rounds.ask(0, 1, max_tokens=100)
    rounds.answer(*(result(id, say("OK", usage=(90, 10))) for id in rounds.ids))
    assert rounds.ask(0, 1, 2, max_tokens=100) == [Reply, Reply, Stopped]
    assert rounds.written == 0


def test_a_key_in_the_results_stays_out_of_the_journal(rounds, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-test-0123456789")
    rounds.ask(0, 1)
    rounds.answer(result(rounds.ids[0], say(key)), result(rounds.ids[1], fail(400, key)))
    assert rounds.ask(0, 1) == [Reply, Unanswered]
    assert key not in (rounds.root / "work/journal.jsonl").read_text()


def test_a_file_in_place_of_the_folder_is_a_resource_error(rounds):
    rounds.folder.write_text("")
    with pytest.raises(ResourceError, match="--llm-batch"):
        rounds.ask(0)


def test_failures_are_read_from_the_providers_second_file(rounds):
    rounds.ask(0, 1, 2)
    first, second, third = rounds.ids
    rounds.answer(result(first, say("OK")))
    failures = result(second, OVERFLOWS["openai"]), error(third, "batch_expired")
    (rounds.folder / "errors.jsonl").write_text("\n".join(failures))
    assert rounds.ask(0, 1, 2) == [Reply, ContextOverflow, BatchPending]


def test_a_round_that_answers_nothing_says_so(rounds, capsys):
    rounds.ask(0, 1)
    rounds.answer(result(rounds.ids[0], say("OK")))
    rounds.ask(0, 1)
    assert not capsys.readouterr().err
    rounds.ask(0, 1)
    assert "answered any of the 1 requests" in capsys.readouterr().err


def test_the_users_own_fields_go_into_the_batch_which_never_streams(rounds):
    rounds.ask(0, fields={"reasoning_effort": "low", "stream": True})
    assert rounds.requests[0]["body"] == {"model": "m", "messages": START, "reasoning_effort": "low"}
