"""A model with its example inputs, as the caller gives it. Imports no torch."""

import codecs
import contextlib
import hashlib
import os
import re
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from kopt.errors import SpecError
from kopt.examples import EXAMPLES

_HF_CONFIG = "config.json"
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


class Call:
    """The arguments of one call of a model."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args = args
        self.kwargs = kwargs


@dataclass(frozen=True)
class Spec:
    """What a SPEC factory may return.

    `inputs` are example calls, or a workload: a function that takes the model and uses it as production does.
    `context` returns a context manager for each call to run in, such as autocast. `draw` returns fresh, valid inputs
    in the form of `inputs`. `dynamic_shapes` names the dimensions that vary, in torch.export's syntax.
    """

    model: Any
    inputs: Any
    context: Callable[[], contextlib.AbstractContextManager[Any]] | None = None
    draw: Callable[[], Any] | None = None
    dynamic_shapes: Any = None


class SpecRef(Struct, frozen=True):
    """A SPEC as the command line names it, for a worker to load."""

    text: str
    device: str | None = None
    args: dict[str, Any] = {}


def is_workload(inputs: Any) -> bool:
    """Whether `inputs` is a function that uses the model, and not example calls."""
    return callable(inputs)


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
        "arguments, a kopt.Call, a list of those for several calls, or a function that takes the model and uses it."
    )


def split_spec(text: str) -> tuple[str, str]:
    """A SPEC's file, module, `example` or `hf`, and the name after its colon. Checks what needs no import."""
    if text.startswith("hf:"):
        return "hf", _hub_name_or_folder(text.removeprefix("hf:"))
    if text.endswith(".pt2"):
        _check_exported_program(text)
        return text, ""
    where, colon, name = text.rpartition(":")
    if not colon or text.endswith(".py"):
        where, name = text, ""
    if where == "example" and name not in EXAMPLES:
        raise SpecError(f"There is no example {name!r}. Known: {', '.join(f'example:{known}' for known in EXAMPLES)}.")
    if where.endswith(".py"):
        if _first_bytes(where) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            raise SpecError(f"The SPEC file {where} is UTF-16, which Python does not read. Save it as UTF-8.")
    elif not name or not all(part.isidentifier() for part in where.split(".")):
        forms = "Give file.py, file.py:factory, package.module:factory, hf:ORG/NAME, model.pt2 or example:NAME."
        if os.path.isfile(f"{where}.py"):
            forms = f"Did you mean {where}.py{colon if name else ''}{name}?"
        elif os.path.isfile(where):
            forms = "A SPEC file is Python source whose name ends in `.py`, or an exported program in a `.pt2`."
        elif os.path.isfile(os.path.join(text, _HF_CONFIG)):
            forms = f"Did you mean hf:{text}?"
        raise SpecError(f"{text!r} is not a SPEC. {forms}")
    return where, name


def spec_name(text: str) -> str:
    """What a bundle calls the model. It leaves out this machine's folders."""
    where, name = split_spec(text)
    if where != "hf":
        return text.rpartition("/")[2]
    return f"hf:{os.path.basename(os.path.abspath(name))}" if os.path.isdir(name) else text


def spec_origin(text: str) -> tuple[str, str]:
    """The same on another machine, where the SPEC's file or folder may lie elsewhere."""
    where, name = split_spec(text)
    if where == "hf" and os.path.isdir(name):
        return where, _digest(os.path.join(name, _HF_CONFIG))
    return _digest(where) if where.endswith((".py", ".pt2")) else where, name


def _digest(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hub_name_or_folder(name: str) -> str:
    """A folder comes before a name on the Hub, as in transformers."""
    name = os.path.expanduser(name)  # a shell leaves a tilde after a colon alone
    if os.path.isdir(name):
        if not os.path.isfile(config := os.path.join(name, _HF_CONFIG)):
            raise SpecError(f"The folder {name} has no {_HF_CONFIG}. Name one that a model's save_pretrained wrote.")
        _first_bytes(config)
    elif not _HUB_NAME.fullmatch(name):
        raise SpecError(f"{name!r} is neither a folder nor a name on the Hugging Face Hub. Give hf:ORG/NAME.")
    return name


def _check_exported_program(path: str) -> None:
    _first_bytes(path)
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError):
        raise SpecError(f"{path} is damaged, or is no archive. Write it again with torch.export.save.") from None
    # The second name is that of torch 2.7 and before, which torch still reads.
    if not any(name.endswith(("models/model.json", "serialized_exported_program.json")) for name in members):
        compiled = ", only code that AOTInductor compiled" if any("/aotinductor/" in name for name in members) else ""
        raise SpecError(f"{path} holds no exported program{compiled}. Give a file that torch.export.save wrote.")


def _first_bytes(path: str) -> bytes:
    if not os.path.isfile(path):
        raise SpecError(f"The SPEC file {path} does not exist. Check the path.")
    try:
        with open(path, "rb") as file:
            return file.read(2)
    except OSError as error:
        raise SpecError(f"Cannot read the SPEC file {path}: {error.strerror}. Check its permissions.") from None
