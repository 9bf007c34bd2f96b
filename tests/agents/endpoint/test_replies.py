import json
import random

import pytest
from scripted_server import history_fault

from kopt.agents.endpoint.chat import Question, Tool
from kopt.agents.endpoint.replies import Completion, Failure, read_response, to_reply
from kopt.pipeline.session.journal import Journal

SUBMIT = Tool("submit", "Submit a module.", {"type": "object"})
USER = {"role": "user", "content": "Go."}
SECRET = "sk-test/0123456789"


def read(message, finish_reason="stop", schema=None, history=(USER,)):
    """The reply, once it has shown that it can be journalled and sent back."""
    body = json.dumps({"choices": [{"message": message, "finish_reason": finish_reason}]})
    question = Question(list(history), () if schema else (SUBMIT,), schema)
    reply = to_reply(read_response(200, body, [SECRET]), question, [SECRET])
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Done."} for call in reply.calls]
    assert history_fault({"messages": [*history, reply.message, *results, USER], "tools": ["submit"]}) is None
    Journal.key(reply)
    json.dumps([reply.message, [call.arguments for call in reply.calls]], ensure_ascii=False, allow_nan=False).encode()
    return reply


def calling(*arguments, name="submit", id="a"):
    return {"tool_calls": [{"id": id, "function": {"name": name, "arguments": each}} for each in arguments]}


def made(reply):
    return [(call.name, call.arguments) for call in reply.calls]


@pytest.mark.parametrize(
    ("sent", "arguments"),
    [
        ('{"a": 1}', {"a": 1}),
        ({"a": 1}, {"a": 1}),
        (json.dumps('{"a": 1}'), {"a": 1}),
        ('{"a": "x\ny"}', {"a": "x\ny"}),
        ("", {}),
        (None, {}),
        ('{"a": "cut', None),
        ("[1]", None),
        (7, None),
        pytest.param("[" * 100_000, None, id="nested"),
    ],
)
def test_arguments_are_an_object_or_none_and_always_valid_in_the_history(sent, arguments):
    reply = read(calling(sent))
    assert made(reply) == [("submit", arguments)]
    assert json.loads(reply.message["tool_calls"][0]["function"]["arguments"]) == (arguments or {})


def test_a_call_cut_off_before_its_arguments_is_not_a_call_without_arguments():
    reply = read(calling(""), finish_reason="length")
    assert reply.truncated
    assert made(reply) == [("submit", None)]


def test_duplicates_are_dropped_and_ids_are_unique_in_the_whole_conversation():
    first = read(calling('{"a": 1, "b": 2}', {"b": 2, "a": 1}, '{"a": 3}'))
    assert made(first) == [("submit", {"a": 1, "b": 2}), ("submit", {"a": 3})]
    assert first.calls[0].id == "a"
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Done."} for call in first.calls]
    second = read(calling("{}"), history=[USER, first.message, *results])
    assert len({call.id for call in first.calls + second.calls}) == 3


@pytest.mark.parametrize(("sent", "name"), [("functions.submit", "submit"), ("a b!", "a_b_"), (None, "unnamed")])
def test_a_name_is_made_acceptable(sent, name):
    assert made(read(calling("{}", name=sent))) == [(name, {})]


def test_the_old_function_call_field_is_a_call():
    assert made(read({"function_call": {"name": "submit", "arguments": "{}"}})) == [("submit", {})]


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (None, ""),
        ([{"type": "thinking", "text": "no"}, {"type": "text", "text": "a"}, "b"], "ab"),
        ('<think>Say <tool_call>{"name": "submit"}</tool_call>?</think>\nNo.', "No."),
        ("The <tool_call> tag is odd.", "The <tool_call> tag is odd."),
    ],
)
def test_the_text_is_what_was_said_and_not_what_was_thought(content, text):
    reply = read({"content": content, "tool_calls": []})
    assert (reply.text, reply.calls) == (text, ())


@pytest.mark.parametrize(
    ("content", "text", "arguments"),
    [
        ('So. <tool_call>\n{"name": "submit", "arguments": {"a": 1}}\n</tool_call>', "So.", [{"a": 1}]),
        ('<tool_call>{"name": "submit", "arguments": {"a": "</tool_call>"}}</tool_call>', "", [{"a": "</tool_call>"}]),
        ('<tool_call>{"name": "submit"}</tool_call><tool_call>{"name": "submit", "arguments": 1}', "", [{}, None]),
        ('<tool_call>{"name": "submit", "arguments": {"a": "cut', "", [None]),
        ('{"name": "submit", "parameters": {"a": 1}}', "", [{"a": 1}]),
    ],
)
def test_calls_written_as_text_are_calls(content, text, arguments):
    reply = read({"content": content})
    assert (reply.text, made(reply)) == (text, [("submit", each) for each in arguments])


@pytest.mark.parametrize("content", ['{"a": 1}', '```\n{"a": 1}\n```', 'Here:\n```json\n{"a": 1}\n```\nDone.'])
def test_json_asked_for_by_a_schema_is_a_call(content):
    assert made(read({"content": content}, schema=SUBMIT)) == [("submit", {"a": 1})]


@pytest.mark.parametrize("content", ['```python\nCONFIGS = [{"BLOCK": 512}]\n```', '{"a": "cut', "[1]"])
def test_what_is_not_the_json_asked_for_stays_text(content):
    reply = read({"content": content}, schema=SUBMIT)
    assert (reply.text, reply.calls) == (content, ())


def test_characters_and_numbers_that_break_files_and_keys_are_replaced():
    arguments = '{"a": "x\\u0000\\ud800", "b": NaN, "c": 1' + "0" * 5000 + ', "d": ' + "[" * 200 + "]" * 200 + "}"
    reply = read({"content": "\udc00\0", "\ud800": 1e999, **calling(arguments)})
    assert reply.text == "\ufffd\ufffd"
    assert reply.calls[0].arguments.items() >= {"a": "x\ufffd\ufffd", "b": None, "c": None}.items()


def test_a_body_nested_beyond_reading_is_refused_and_not_retried():
    assert read_response(200, "[" * 100_000, []).kind == "refused"


def test_a_secret_is_removed_even_if_json_escapes_hide_it():
    escaped = json.dumps({"a": SECRET}).replace("/", "\\/")
    reply = read({"content": SECRET, "reasoning": [SECRET], **calling(escaped)})
    assert "0123456789" not in repr(reply)


def test_a_placeholder_key_does_not_damage_code():
    body = {"choices": [{"message": {"content": "x = torch.empty(1)"}}]}
    assert read_response(200, body, ["x", "empty"]).message["content"] == "x = torch.empty(1)"


def test_tokens_are_estimated_at_three_characters_where_none_are_counted():
    reply = read({"content": "y" * 600}, history=[{"role": "user", "content": "x" * 3000}])
    assert 1000 <= reply.prompt_tokens < 1030
    assert 200 <= reply.completion_tokens < 210


def test_any_json_gives_a_failure_or_valid_history():
    rng = random.Random(0)
    keys = ["content", "tool_calls", "function_call", "function", "name", "arguments", "id", "type", "text", "role"]
    leaves = [None, "", "submit", "{}", 0, 2**70, True, "\ud800", '<tool_call>{"name": [1]}', '{"name": {}}']

    def draw(depth):
        shape = rng.random() * depth
        if shape < 0.7:
            return rng.choice(leaves)
        if shape < 1.5:
            return [draw(depth - 1) for _ in range(rng.randrange(3))]
        return {key: draw(depth - 1) for key in rng.sample(keys, 4)}

    for _ in range(300):
        read({key: draw(4) for key in rng.sample(keys, 4)}, schema=rng.choice([None, SUBMIT]))
        body = {key: draw(3) for key in rng.sample(["choices", "error", "usage", "message"], 2)}
        assert isinstance(read_response(rng.choice([200, 400, 500]), json.dumps(body), []), Completion | Failure)
