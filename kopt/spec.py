"""A model with its example inputs, as the caller gives it. Imports no torch."""

import codecs
import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from kopt.errors import SpecError
from kopt.examples import EXAMPLES


class Call:
    """The arguments of one call of a model."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args = args
        self.kwargs = kwargs


@dataclass(frozen=True)
class Spec:
    """What a SPEC factory may return.

    `context` returns a context manager for each call to run in, such as autocast. `draw` returns fresh, valid inputs
    in the form of `inputs`. `dynamic_shapes` names the dimensions that vary, in torch.export's syntax.
    """

    model: Callable[..., Any]
    inputs: Any
    context: Callable[[], contextlib.AbstractContextManager[Any]] | None = None
    draw: Callable[[], Any] | None = None
    dynamic_shapes: Any = None


class SpecRef(Struct, frozen=True):
    """A SPEC as the command line names it, for a worker to load."""

    text: str
    device: str | None = None
    args: dict[str, Any] = {}


def as_calls(inputs: Any) -> list[Call]:
    examples = inputs if isinstance(inputs, list) else [inputs]
    if not examples:
        raise SpecError("The list of example inputs is empty. Give at least one call.")
    return [_as_call(example) for example in examples]


def _as_call(example: Any) -> Call:
    if isinstance(example, Call):
        return example
    if isinstance(example, tuple):
        return Call(*example)
    if isinstance(example, dict) and all(isinstance(name, str) for name in example):
        return Call(**example)
    raise SpecError(
        f"An example call is a {type(example).__name__}. Give a tuple of arguments such as `(x,)`, a dict of keyword "
        "arguments, a kopt.Call, or a list of those for several calls."
    )


def split_spec(text: str) -> tuple[str, str]:
    """A SPEC's file, module or the word `example`, and the name after its colon. Checks what needs no import."""
    where, colon, name = text.rpartition(":")
    if not colon or text.endswith(".py"):
        where, name = text, ""
    if where == "example" and name not in EXAMPLES:
        raise SpecError(f"There is no example {name!r}. Known: {', '.join(f'example:{known}' for known in EXAMPLES)}.")
    if where.endswith(".py"):
        _check_file(where)
    elif not name or not all(part.isidentifier() for part in where.split(".")):
        forms = "Give file.py, file.py:factory, package.module:factory or example:NAME."
        if os.path.isfile(f"{where}.py"):
            forms = f"Did you mean {where}.py{colon if name else ''}{name}?"
        elif os.path.isfile(where):
            forms = "A SPEC file is Python source, and its name ends in `.py`."
        raise SpecError(f"{text!r} is not a SPEC. {forms}")
    return where, name


def _check_file(path: str) -> None:
    if not os.path.isfile(path):
        raise SpecError(f"The SPEC file {path} does not exist. Check the path.")
    try:
        with open(path, "rb") as file:
            start = file.read(2)
    except OSError as error:
        raise SpecError(f"Cannot read the SPEC file {path}: {error.strerror}. Check its permissions.") from None
    if start in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        raise SpecError(f"The SPEC file {path} is UTF-16, which Python does not read. Save it as UTF-8.")
