import asyncio
import base64
import email.utils
import logging
import socket
import threading
import time

import pytest
from scripted_server import fail, hang_up, in_turn, say, scripted_server
from server_quirks import OVERFLOWS, QUIRKS

from kopt.agents.endpoint import check, client
from kopt.agents.endpoint.chat import Question, Tool
from kopt.agents.endpoint.client import Client, Endpoint, RetryPolicy
from kopt.agents.endpoint.dialect import Dialect
from kopt.agents.endpoint.replies import Completion
from kopt.agents.team import check_setup
from kopt.errors import ResourceError, UsageError
from kopt.options import Options

KEY = "sk-test-0123456789"
SUBMIT = Tool("submit", "Submit a module.", {"type": "object"})
PLAIN = Question([{"role": "user", "content": "Go."}])
WITH_TOOLS = Question(PLAIN.messages, (SUBMIT,))
OK = say("OK")
NO_QUOTA = fail(429, {"error": {"message": "You exceeded your quota", "type": "insufficient_quota"}})


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    async def record(seconds):
        asked.append(seconds)

    asked = []
    monkeypatch.setattr(client, "pause", record)
    monkeypatch.setenv("KOPT_API_KEY", KEY)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    return asked


def send(url, *questions, seconds=900):
    async def main():
        session = Client(Endpoint(url), "m", RetryPolicy(seconds), Dialect.streaming({}))
        try:
            return [await session.complete(question) for question in questions or [PLAIN]][-1]
        finally:
            await session.close()

    return asyncio.run(main())


def check_endpoint(url, model, **options):
    assert check_setup(Options(llm_url=url, llm_model=model, **options), None)


def test_little_is_sent():
    with scripted_server(in_turn(OK)) as server:
        send(server.url, WITH_TOOLS)
    [request] = server.requests
    assert request.body.keys() == {"model", "messages", "tools", "max_tokens", "stream", "stream_options"}
    assert (request.body["max_tokens"], request.headers["authorization"]) == (16384, f"Bearer {KEY}")
    assert "api-key" not in request.headers


def test_the_key_is_optional_and_kopts_own_variable_comes_first(monkeypatch):
    with scripted_server(in_turn(OK)) as server:
        monkeypatch.setenv("OPENAI_API_KEY", "second\n")
        for name in client.KEY_VARIABLES:
            send(server.url)
            monkeypatch.delenv(name)
        send(server.url)
    assert [r.headers.get("authorization") for r in server.requests] == [f"Bearer {KEY}", "Bearer second", None]


def test_a_key_that_no_header_can_hold_is_refused_unseen(monkeypatch):
    monkeypatch.setenv("KOPT_API_KEY", f"{KEY}\nmore")
    with pytest.raises(UsageError, match="KOPT_API_KEY") as caught:
        Endpoint("http://localhost/v1")
    assert KEY not in str(caught.value)


@pytest.mark.parametrize(
    ("served", "given"),
    [
        *[("/v1", given) for given in ("", "/", "/v1", "/v1/", "/v1/chat/completions")],
        ("", ""),
        ("", "/v1"),
        ("/api/v1", "/api"),
        ("/v1beta/openai", "/v1beta/openai/"),
    ],
)
def test_a_base_url_works_with_and_without_v1_and_is_found_once(served, given):
    with scripted_server(in_turn(OK), served) as server:
        assert isinstance(send(server.origin + given, PLAIN, PLAIN), Completion)
    assert [request.path for request in server.requests[-2:]] == [f"{served}/chat/completions"] * 2


def test_azure_gets_its_header_and_keeps_its_query():
    with scripted_server(in_turn(OK), "/openai/deployments/d") as server:
        send(f"{server.url}/?api-version=2024-10-21")
    [request] = server.requests
    assert request.path == "/openai/deployments/d/chat/completions?api-version=2024-10-21"
    assert request.headers["api-key"] == KEY


def refusing_the_limit(message):
    return lambda request: fail(400, message) if request.body.get("max_tokens") == 16384 else OK


@pytest.mark.parametrize(
    ("handler", "limit"),
    [
        (QUIRKS["refuses_max_tokens"](in_turn(OK)), {"max_completion_tokens": 16384}),
        (QUIRKS["small_context"](in_turn(OK)), {}),
        (refusing_the_limit("max_tokens is too large: 16384. This model supports at most 4096."), {"max_tokens": 4096}),
        (refusing_the_limit("The valid range of max_tokens is [1, 8192]"), {"max_tokens": 8192}),
        (refusing_the_limit("max_tokens is out of range"), {}),
    ],
)
def test_the_token_limit_is_adapted_once_and_remembered(handler, limit):
    with scripted_server(handler) as server:
        send(server.url, PLAIN, PLAIN)
    sent = [{name: value for name, value in r.body.items() if "tokens" in name} for r in server.requests]
    assert sent == [{"max_tokens": 16384}, limit, limit]


def test_an_adaptation_that_did_not_help_is_forgotten():
    with scripted_server(in_turn(OVERFLOWS["vllm"], OVERFLOWS["vllm"], OK)) as server:
        send(server.url, PLAIN, PLAIN)
    assert [request.body.get("max_tokens") for request in server.requests] == [16384, None, 16384]


@pytest.mark.parametrize(
    "refusal",
    [
        fail(400, "gemma3:latest does not support tools"),
        fail(400, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set'),
        fail(400, "tools is not supported in this model."),
        fail(404, "No endpoints found that support tool use."),
        fail(500, "tools param requires --jinja flag"),
    ],
)
def test_tools_that_are_refused_are_described_in_the_system_message(refusal):
    with scripted_server(lambda request: refusal if request.tools else OK) as server:
        assert isinstance(send(f"{server.url}/chat/completions", WITH_TOOLS, WITH_TOOLS), Completion)
    assert [request.tools for request in server.requests] == [["submit"], [], []]
    system = server.requests[-1].messages[0]
    assert system["role"] == "system"
    assert SUBMIT.description in system["content"]


@pytest.mark.parametrize("server_name", OVERFLOWS)
def test_each_wording_of_an_overflow_is_known(server_name, waits):
    with scripted_server(in_turn(OVERFLOWS[server_name])) as server:
        assert send(server.url, WITH_TOOLS).kind == "overflow"
    assert waits == []


@pytest.mark.parametrize(
    "failure",
    [
        *[fail(status) for status in (408, 409, 429, 500, 502, 503, 529)],
        fail(429, "Request too large for the tokens allowed a minute"),
        fail(200, {"error": {"code": 502, "message": "Provider error"}}),
        fail(200, {"choices": [{"message": {"content": "Half"}, "finish_reason": "error"}]}),
        fail(200, {"choices": []}),
        fail(200, b'{"choices": [{"mess', {"Content-Length": 500}),
        fail(502, b"<html>\xff</html>"),
        hang_up(),
    ],
)
def test_passing_failures_are_retried_ever_more_slowly_with_jitter(failure, waits):
    with scripted_server(in_turn(failure, failure, OK)) as server:
        assert isinstance(send(server.url), Completion)
    first, second = waits
    assert 1 < first <= 1.25
    assert 2 < second <= 2.5


@pytest.mark.parametrize(
    ("body", "headers", "seconds"),
    [
        ("Slow down", {"retry-after-ms": "7500", "Retry-After": "50"}, 7.5),
        ("Slow down", {"Retry-After": "17"}, 17),
        ("Slow down", {"Retry-After": email.utils.formatdate(1_000_040, usegmt=True)}, 40),
        ("Slow down", {"Retry-After": "86400"}, 120),
        ("Slow down", {"Retry-After": "soon"}, 1),
        ([{"error": {"message": "Quota", "details": [{"retryDelay": "23s"}]}}], {}, 23),
    ],
)
def test_the_servers_delay_is_heeded_within_reason(body, headers, seconds, waits, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1_000_000)
    with scripted_server(in_turn(fail(429, body, headers), OK)) as server:
        send(server.url)
    assert seconds <= waits[0] <= seconds * 1.25


@pytest.mark.parametrize(
    "failure",
    [
        *[fail(status) for status in (401, 402, 403, 404)],
        fail(200, {"error": {"code": 402, "message": "Pay"}}),
        fail(400, [{"error": {"message": "API key not valid. Please pass a valid API key."}}]),
        fail(400, "Your credit balance is too low"),
        NO_QUOTA,
    ],
)
def test_after_a_final_status_nothing_more_is_sent(failure):
    with scripted_server(in_turn(OK, failure)) as server:
        assert send(server.url, PLAIN, PLAIN, PLAIN).kind == "final"
    assert len(server.requests) == 2


def test_retries_end():
    with scripted_server(in_turn(fail(503))) as server:
        assert send(server.url, PLAIN, PLAIN).status == 503
    assert [request.text for request in server.requests] == [*["Go."] * 9, "Say OK."]


def test_a_request_that_times_out_is_sent_only_once_more(waits):
    released = threading.Event()
    with scripted_server(lambda request: released.wait() and OK) as server:
        failure = send(server.url, seconds=0.05)
        released.set()
    assert (str(failure), len(waits)) == ("no answer in 0.05 s", 1)


def test_a_redirect_is_not_followed():
    with scripted_server(in_turn(OK)) as other:
        moved = fail(307, b"", {"Location": f"{other.url}/chat/completions"})
        with scripted_server(in_turn(moved)) as server, pytest.raises(ResourceError, match="redirect"):
            check_endpoint(server.url, "m")
    assert other.requests == []


def test_a_huge_reply_is_refused(monkeypatch):
    monkeypatch.setattr(client, "MAX_RESPONSE_BYTES", 1000)
    with scripted_server(in_turn(say("x" * 8000))) as server:
        assert send(server.url).kind == "refused"


@pytest.mark.parametrize("answer", [OK, fail(429, "Slow down", {"Retry-After": "60"})])
def test_the_check_passes_an_endpoint_that_answers_or_is_busy(answer, waits):
    with scripted_server(QUIRKS["refuses_max_tokens"](in_turn(answer))) as server:
        check_endpoint(server.url, "m")
    assert server.requests[-1].body["max_completion_tokens"] == 16
    assert sum(waits) < 2


def test_the_check_works_inside_an_event_loop():
    async def notebook_cell(url):
        check_endpoint(url, "m")

    with scripted_server(in_turn(OK)) as server:
        asyncio.run(notebook_cell(server.url))
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("failure", "words"),
    [
        (fail(401, "Bad key"), "HTTP 401: Bad key. Set KOPT_API_KEY"),
        (fail(402), "credit"),
        (NO_QUOTA, "exceeded your quota.*Add credit"),
        (fail(403), "may use this model"),
        (fail(404, "No model m"), "No model m. Check --llm-model"),
        (fail(400, "Something else"), "Something else. Check"),
        (fail(200, {"error": {"message": "No provider"}}), "No provider. Check"),
        (fail(200, b"<!doctype html><title>Sign in</title>"), r"HTML page \(Sign in\). Check"),
        (fail(503, "Loading model", {"Retry-After": "60"}), "Loading model. Check"),
    ],
)
def test_the_check_gives_cause_and_remedy_without_long_waits(failure, words, waits):
    with scripted_server(in_turn(failure)) as server, pytest.raises(ResourceError, match=words):
        check_endpoint(server.url, "m")
    assert sum(waits) < 2


def test_the_check_reports_a_refused_connection():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(ResourceError, match=r"connection failed.*server is running"):
            check_endpoint(f"http://127.0.0.1:{deaf.getsockname()[1]}", "m")


def test_the_check_gives_up_on_silence():
    released = threading.Event()
    with scripted_server(lambda request: released.wait() and OK) as server:
        with pytest.raises(ResourceError, match=r"no answer in 0\.05 s.*--llm-timeout"):
            check_endpoint(server.url, "m", llm_timeout=0.05)
        released.set()
    assert len(server.requests) <= 1


def test_the_check_waits_for_a_model_to_load_and_says_so(monkeypatch):
    said = threading.Event()
    monkeypatch.setattr(check, "PATIENCE_S", 0.0)
    monkeypatch.setattr(check.Progress, "say", lambda _, text: "loading the model" in text and said.set())
    with scripted_server(lambda request: said.wait(30) and OK) as server:
        check_endpoint(server.url, "m")
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "url",
    ["", "localhost:8000", "ftp://me:hunter2@h", "http://", "http://me:hunter2/x@h", "http://h:99999", "http://a b"],
)
def test_a_bad_url_is_a_usage_error_that_does_not_repeat_it(url):
    with pytest.raises(UsageError, match="http://") as caught:
        Endpoint(url)
    assert "hunter2" not in str(caught.value)


def test_credentials_in_the_url_are_sent_but_never_shown(caplog):
    caplog.set_level(logging.DEBUG)
    token = base64.b64encode(b"me:hunter2").decode()
    with (
        scripted_server(lambda request: fail(401, f"{request.path} {request.headers} hunter2 {KEY}")) as server,
        pytest.raises(ResourceError) as caught,
    ):
        check_endpoint(server.url.replace("//", "//me:hunter2@") + "?key=in-the-query", "m")
    assert server.requests[0].headers["authorization"] == f"Basic {token}"
    assert server.url in str(caught.value)
    assert "HTTP Request" in caplog.text
    assert [word for word in ("hunter2", token, "in-the-query", KEY) if word in f"{caught.value}{caplog.text}"] == []
