"""Prompts from their files, cut to fit."""

import functools
import re
import string
from importlib import resources

from kopt.progress import printable

# Counts somewhat more than common tokenizers do, on code and numbers as well as on prose.
_TOKEN = re.compile(r"[A-Za-z]{1,7}|\d{1,2}|[^\sA-Za-z\d]{1,2}|\n *| {2,}")
_CUT = "\n[... cut to fit ...]\n"


def count_tokens(text: str) -> int:
    return len(_TOKEN.findall(text))


def clip(text: str, tokens: int) -> str:
    """At most about this many tokens, from the start and the end."""
    while (found := count_tokens(text)) > max(tokens, 20):
        keep = max(0, int(len(text) * tokens / found * 0.48) - len(_CUT))
        text = text[:keep] + _CUT + text[len(text) - keep // 2 :]
    return text


def one_line(text: str, length: int) -> str:
    return " ".join(printable(text).split())[:length]


def prompt(name: str, room: int | None = None, /, **fields: object) -> str:
    """The file prompts/NAME.md with its fields filled in. To fit `room` tokens, the longest fields are cut."""
    texts = {key: str(value).strip() for key, value in fields.items()}
    while True:
        filled = string.Template(prompt_file(name)).substitute(texts).strip()
        excess = 0 if room is None else count_tokens(filled) - room
        longest = max(texts, key=lambda key: len(texts[key]), default="")
        if excess <= 0 or (size := count_tokens(texts.get(longest, ""))) < 100:
            return filled
        texts[longest] = clip(texts[longest], max(size - excess, size // 2))


@functools.cache
def prompt_file(name: str) -> str:
    return resources.files("kopt.agents").joinpath("prompts", f"{name}.md").read_text("utf-8")
