"""Streamed replies: how their events are put together, and what becomes of one that goes wrong."""

import asyncio
import json
import random
import threading
import time

import pytest
from scripted_server import Response, delta, event, fail, hang_up, in_turn, reply, say, scripted_server

from kopt.agents.endpoint import client
from kopt.agents.endpoint.chat import Question, Slot, Unanswered
from kopt.agents.endpoint.check import check_endpoint
from kopt.agents.endpoint.client import Client, Endpoint, RetryPolicy
from kopt.agents.endpoint.dialect import Dialect
from kopt.agents.endpoint.llm import Llm
from kopt.agents.endpoint.replies import Completion, read_response
from kopt.agents.endpoint.stream import Stream
from kopt.errors import ResourceError
from kopt.options import Options
from kopt.pipeline.session.journal import Journal
from kopt.progress import Progress

GO = Question([{"role": "user", "content": "Go."}])
OK, DONE = say("OK"), b"data: [DONE]\n\n"
SIGNED = {"extra_content": {"google": {"thought_signature": "c2ln"}}}


@pytest.fixture(autouse=True)
def no_waits(monkeypatch):
    monkeypatch.setattr(client, "pause", lambda seconds: asyncio.sleep(0))


def send(url, times=1, seconds=900, **options):
    async def main():
        session = Client(Endpoint(url), "m", RetryPolicy(seconds), Dialect.streaming(options))
        try:
            return [await session.complete(GO) for _ in range(times)][-1]
        finally:
            await session.close()

    return asyncio.run(main())


def events(*pieces):
    return Response(200, iter(pieces))


def merged(*deltas):
    stream = Stream()
    for fields in deltas:
        stream.add(delta(**fields).decode().strip())
    stream.add("data: [DONE]")
    return stream.body()["choices"][0]["message"]


def entry(name=None, arguments="", **fields):
    return {"function": {"arguments": arguments} | ({"name": name} if name else {}), **fields}


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        pytest.param(
            [entry("a", "{", index=0, id="1"), entry("b", "{", index=1, id="2"), entry(None, "}", index=0)],
            [entry("a", "{}", id="1"), entry("b", "{", id="2")],
            id="interleaved",
        ),
        pytest.param(
            [entry("a", '{"x"', id="1"), entry(None, ": 1}"), SIGNED, entry("a", "{}", id="2")],
            [entry("a", '{"x": 1}', id="1", **SIGNED), entry("a", "{}", id="2")],
            id="no index",
        ),
        pytest.param(
            [entry("a", '{"x": 1}', index=0, id=""), entry("a", '{"x": 2}', index=0, id="")],
            [entry("a", '{"x": 1}', id=""), entry("a", '{"x": 2}', id="")],
            id="one index and no ids",
        ),
        pytest.param(
            [entry("a", piece, index=0, id="1", type="function") for piece in ("", '{"x', '": 1}', "")],
            [entry("a", '{"x": 1}', id="1", type="function")],
            id="repeated names",
        ),
        pytest.param(
            [entry("a", "", index=0, id="1"), entry(None, "{", index=0, id="2"), entry(None, "}", index=0, id="3")],
            [entry("a", "{}", id="3")],
            id="a new id for each piece",
        ),
    ],
)
def test_calls_are_put_together(pieces, expected):
    assert merged(*({"role": "assistant", "tool_calls": [piece]} for piece in pieces))["tool_calls"] == expected


def test_reasoning_is_kept_whole_for_the_next_turn():
    def thought(text, **fields):
        return {"type": "reasoning.text", "index": 0, "text": text, **fields}

    sealed = {"type": "reasoning.encrypted", "index": 0, "data": "e30="}
    details = [thought("H"), thought("m.", signature="s"), sealed]
    pieces = [{"role": "assistant", "content": None, "reasoning": "a", "reasoning_details": [x]} for x in details]
    assert merged(*pieces, {"content": "Yes"}, {"content": None}) == {
        "role": "assistant",
        "content": "Yes",
        "reasoning": "aaa",
        "reasoning_details": [thought("Hm.", signature="s"), sealed],
    }


def test_any_events_give_a_completion_or_a_failure():
    rng = random.Random(0)
    names = ["content", "tool_calls", "function", "arguments", "name", "index", "id", "type", "text"]

    def draw(depth):
        kinds = [None, 0, 1, "", "{}", True]
        if depth and rng.random() < 0.7:
            inner = {name: draw(depth - 1) for name in rng.sample(names, 3)}
            return rng.choice([inner, [inner, draw(depth - 1)]])
        return rng.choice(kinds)

    for _ in range(300):
        stream = Stream()
        for _ in range(4):
            stream.add(f"data: {json.dumps({'choices': [{'delta': draw(4)}]})}")
        stream.add("data: [DONE]")
        outcome = read_response(200, stream.body(), ())
        assert isinstance(outcome, Completion) or outcome.kind == "retry"


def test_a_stream_may_be_cut_into_packets_anywhere_and_hides_a_key_in_pieces(monkeypatch):
    monkeypatch.setenv("KOPT_API_KEY", "sk-0123456789")
    whole = delta(content="é\u2028sk-012") + delta("stop", content="3456789") + event({"usage": {"prompt_tokens": 7}})
    data = whole.replace(b"\n", b"\r\n").rstrip()
    with scripted_server(lambda request: events(*(data[i : i + 1] for i in range(len(data))))) as server:
        assert send(server.url) == Completion({"content": "é\u2028[secret]"}, False, 7, None)


@pytest.mark.parametrize(
    "ending",
    [
        b"",
        b'data: {"choices": [{"del',
        event({"error": {"code": 502, "message": "The provider left"}}) + DONE,
        delta("error") + DONE,
        b'error: {"code": 500, "message": "Slot lost"}\n\n',
    ],
)
def test_a_stream_that_is_cut_or_carries_a_passing_error_is_sent_again(ending):
    script = iter([events(delta(content="Half"), ending), OK])
    with scripted_server(lambda request: next(script)) as server:
        assert send(server.url).message["content"] == "OK"
    assert [request.body["stream"] for request in server.requests] == [True, True]


@pytest.mark.parametrize(
    ("error", "kind"),
    [({"code": 402, "message": "Pay"}, "final"), ({"code": 400, "message": "Over the context length"}, "overflow")],
)
def test_an_error_in_a_stream_means_what_it_would_in_a_plain_reply(error, kind):
    with scripted_server(lambda request: events(delta(content="H"), event({"error": error}))) as server:
        assert send(server.url).kind == kind


def test_the_time_limit_is_on_silence_and_comments_do_not_break_it():
    def ticking(piece, count):
        for _ in range(count):
            time.sleep(0.05)
            yield piece
        yield DONE

    with scripted_server(lambda request: Response(200, ticking(delta(content="x"), 25))) as server:
        assert send(server.url, seconds=1).message["content"] == "x" * 25
    with scripted_server(lambda request: Response(200, ticking(b": busy\n\n", 1000))) as server:
        assert str(send(server.url, seconds=0.1)) == "no answer in 0.1 s"


def test_a_refusal_that_names_nothing_is_tried_once_without_streaming():
    with scripted_server(lambda request: fail(400, "Bad request") if "stream" in request.body else OK) as server:
        assert isinstance(send(server.url, times=2), Completion)
    assert ["stream" in request.body for request in server.requests] == [True, False, False]
    with scripted_server(in_turn(OK, fail(400, "Bad request"))) as server:
        assert send(server.url, times=2).kind == "refused"
    assert len(server.requests) == 2


@pytest.mark.parametrize("fault", ["silent", "504", "dropped", "500"])
def test_one_bad_question_stops_no_other_and_is_asked_again_in_the_next_run(tmp_path, monkeypatch, fault):
    monkeypatch.setattr(client, "IDLE_S", 0.0)
    released = threading.Event()

    def handler(request):
        if request.text != "Hard." or released.is_set():
            return OK
        return {"504": fail(504), "dropped": hang_up(), "500": fail(500)}.get(fault) or (released.wait() and OK)

    async def main(url):
        options = Options(llm_model="m", llm_url=url, llm_timeout=0.5 if fault == "silent" else 900)
        with Journal(tmp_path) as journal:
            async with Llm(options, journal, "s", Progress(True)) as llm:
                asked = [llm.ask(Slot("planner", "r"), [{"role": "user", "content": x}]) for x in ("Hard.", "Easy.")]
                return [(await asyncio.gather(one, return_exceptions=True))[0] for one in asked], llm.stopped

    with scripted_server(handler) as server:
        (hard, easy), stopped = asyncio.run(main(server.url))
        assert (type(hard), easy.text, stopped) == (Unanswered, "OK", None)
        assert sum(request.text == "Hard." for request in server.requests) == (9 if fault == "500" else 2)
        released.set()
        assert asyncio.run(main(server.url))[0][0].text == "OK"


def thinking(tokens, most=10**6, visible=""):
    """A model that needs so many tokens, on a server that allows a limit of `most`."""

    def handler(request):
        if (limit := request.body["max_tokens"]) > most:
            return fail(400, f"max_tokens is too large: this model supports at most {most}")
        message = {"content": "OK" if limit >= tokens else visible, "reasoning_content": "Hm."}
        return reply(message, "stop" if limit >= tokens else "length", usage=(100, min(limit, tokens)))

    return handler


@pytest.mark.parametrize(
    ("handler", "limits", "truncated"),
    [
        (thinking(40_000), [16384, 32768, 65536, 65536], False),
        (thinking(10**5), [16384, 32768, 65536, 65536], True),
        (thinking(40_000, most=20_000), [16384, 32768, 20_000, 20_000], True),
        (thinking(40_000, visible="again " * 10_000), [16384, 16384], True),
    ],
    ids=["thinks", "never ends", "capped", "rambles"],
)
def test_the_limit_rises_where_reasoning_uses_it_up(handler, limits, truncated):
    with scripted_server(handler) as server:
        assert send(server.url, times=2).truncated == truncated
    assert [request.body["max_tokens"] for request in server.requests] == limits


def test_replies_that_were_cut_off_count_towards_the_budget():
    with scripted_server(thinking(20_000)) as server:
        assert send(server.url).completion_tokens == 100 + 16384 + 20_000


def test_thinking_that_is_only_in_the_total_counts():
    body = say("OK").body | {"usage": {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 5110}}
    with scripted_server(in_turn(Response(200, body))) as server:
        assert send(server.url).completion_tokens == 5010


@pytest.mark.parametrize(
    ("options", "fields"),
    [
        ({"reasoning_effort": "low", "stream_options": None}, {"max_tokens": 16384, "stream": True}),
        ({"max_completion_tokens": 99, "stream": False}, {}),
    ],
)
def test_the_users_own_fields_go_into_each_request(options, fields):
    with scripted_server(in_turn(OK)) as server:
        send(server.url, **options)
    own = {name: value for name, value in options.items() if value}
    assert server.requests[0].body == {"model": "m", "messages": GO.messages, **own, **fields}


@pytest.mark.parametrize("stream", [True, False])
def test_thinking_that_leaves_no_message_at_all_gets_more_room(stream):
    body = {"choices": [{"index": 0, "finish_reason": "length"}], "usage": {"prompt_tokens": 9, "total_tokens": 16393}}
    script = iter([events(event(body), DONE) if stream else Response(200, json.dumps(body).encode()), OK])
    with scripted_server(lambda request: next(script)) as server:
        assert send(server.url).message["content"] == "OK"
    assert [request.body["max_tokens"] for request in server.requests] == [16384, 32768]


def test_a_stream_that_a_filter_withholds_is_not_sent_for_again():
    with scripted_server(lambda request: events(delta("content_filter"), DONE)) as server:
        assert send(server.url).kind == "refused"
    assert len(server.requests) == 2  # the second without streaming


def test_null_leaves_the_stream_field_out_like_any_other():
    assert not Dialect.streaming({"stream": None}).body("m", GO).keys() & {"stream", "stream_options"}


def test_a_credential_among_the_further_fields_is_not_shown_or_stored_when_echoed(tmp_path, capsys):
    fields = {"api_key": "first-0123456789", "extra_headers": {"Authorization": "Bearer second-0123456789"}}

    async def main(url):
        options = Options(llm_model="m", llm_url=url, llm_options=fields)
        with pytest.raises(ResourceError) as checked:
            await check_endpoint(options)
        with Journal(tmp_path) as journal, pytest.raises(Unanswered):
            async with Llm(options, journal, "s", Progress(True)) as llm:
                await llm.ask(Slot("planner", "r"), GO.messages)
        return str(checked.value)

    with scripted_server(lambda request: fail(422, "Extra inputs: first-0123456789, second-0123456789")) as server:
        shown = [asyncio.run(main(server.url)), capsys.readouterr().err]
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()).decode(errors="replace")
    assert all("Extra inputs: [secret], [secret]" in text for text in (*shown, stored))
