"""Putting a streamed reply together into the body that a plain request would have got."""

from contextlib import suppress
from typing import Any

from kopt.agents.endpoint.replies import as_object, clean, parse_json

# These come in pieces. Any other field comes whole, and some servers repeat it in every event.
_TEXTS = ("content", "reasoning", "reasoning_content", "refusal", "arguments", "text", "summary", "thinking")


class Stream:
    """Takes the lines of server-sent events. `started` stays false where the server has sent a plain reply."""

    def __init__(self) -> None:
        self.started = self.ended = False
        self._message: dict[str, Any] = {}
        self._choice: dict[str, Any] = {}
        self._body: dict[str, Any] = {}

    def add(self, line: str) -> bool:
        """Whether the line held an event. Comments, which only keep the connection open, do not."""
        field, _, data = line.removeprefix("\ufeff").partition(":")
        if field not in ("data", "error") or not data.strip() or self.ended:
            return False
        self.started, self.ended = True, data.strip() == "[DONE]"
        if not self.ended:
            try:
                event = clean(parse_json(data.strip()))
            except (ValueError, RecursionError):
                event = {"error": "the stream was cut off, or is garbled"}
            self._take({"error": event} if field == "error" else as_object(event))
        return True

    def body(self) -> dict[str, Any]:
        if not (self.ended or self._choice.get("finish_reason")):
            return {"error": "the stream ended before the reply did"}
        for call in calls if isinstance(calls := self._message.get("tool_calls"), list) else ():
            as_object(call).pop("index", None)
        return self._body | {"choices": [self._choice | {"message": self._message or None}]}

    def _take(self, event: dict[str, Any]) -> None:
        choices = event.get("choices")
        choice = as_object(choices[0]) if isinstance(choices, list) and choices else {}
        self._body |= {name: event[name] for name in ("usage", "error") if event.get(name)}
        if not choice.get("index"):
            self._choice |= {name: choice[name] for name in ("finish_reason", "error") if choice.get(name)}
            _extend(self._message, as_object(choice.get("delta") or choice.get("message")))
        self.ended = "error" in self._body or "error" in self._choice


def _extend(whole: dict[str, Any], piece: dict[str, Any]) -> None:
    for name, new in piece.items():
        old = whole.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            _extend(old, new)
        elif isinstance(new, list) or (isinstance(old, list) and new):
            whole[name] = _items(old)
            for item in _items(new):
                _append(whole[name], item)
        elif name in _TEXTS and isinstance(old, str) and isinstance(new, str):
            whole[name] += new
        elif new or name not in whole or old is None:
            whole[name] = new


def _items(value: Any) -> list[Any]:
    """Content may change from text to a list of parts midway."""
    return value if isinstance(value, list) else [{"type": "text", "text": value}] if value else []


def _append(items: list[Any], piece: Any) -> None:
    """A piece continues the last item with its index. Gemini gives no index, and some servers give every call 0."""
    index = as_object(piece).get("index")
    last = next((item for item in reversed(items) if index in (None, as_object(item).get("index"))), None)
    if isinstance(last, dict) and isinstance(piece, dict) and not _is_another(last, piece):
        _extend(last, piece)
    else:
        items.append(piece)


def _is_another(item: dict[str, Any], piece: dict[str, Any]) -> bool:
    ours, theirs = (as_object(one.get("function")) for one in (item, piece))
    if theirs.get("arguments") and not theirs.get("name"):  # Some servers give each piece of a call a new id.
        return False
    pairs = [(item.get(name), piece.get(name)) for name in ("id", "type", "data")]
    pairs.append((ours.get("name"), theirs.get("name")))
    if any(old and new and old != new for old, new in pairs):
        return True
    if theirs.get("name") and theirs.get("arguments"):  # A second call of the same tool may have no id of its own.
        with suppress(ValueError, RecursionError):
            return isinstance(ours.get("arguments"), dict) or isinstance(parse_json(str(ours.get("arguments"))), dict)
    return False
