"""Making a call from a bundle's description of it, for a warm-up that is given no inputs."""

import ast
import contextlib
import dataclasses
import enum
import functools
import sys
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch

from kopt.bundle.schema import Argument, CoveredCall, Form, Mode
from kopt.bundle.sizes import Sizes, evaluate, layout_at
from kopt.runtime.resizing import usual_strides
from kopt.spec import Call


class NoExample(Exception):
    """The bundle does not say enough of an argument to make one."""


def current_mode() -> Mode:
    kinds = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    autocast = tuple((kind, str(torch.get_autocast_dtype(kind)).removeprefix("torch.")) for kind in kinds)
    return Mode(torch.is_inference_mode_enabled(), autocast)


@contextlib.contextmanager
def in_mode(mode: Mode) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(mode.inference))
        stack.enter_context(torch.no_grad())
        for kind, dtype in mode.autocast:
            stack.enter_context(torch.autocast(kind, getattr(torch, dtype)))
        yield


def make_call(covered: CoveredCall, sizes: Sizes, device: torch.device) -> Call:
    """Its tensors hold zeros, which are valid as token ids, positions and masks."""
    pattern = {argument.path: argument for argument in covered.arguments}
    plain = ((int(x.path) if x.path.isdigit() else x.path, _plain_form(x)) for x in covered.arguments)
    forms = covered.example.arguments if covered.example else tuple(plain)
    made = _Maker(pattern, sizes, device).items("", forms)
    args = [value for name, value in made.items() if isinstance(name, int)]
    return Call(*args, **{name: value for name, value in made.items() if isinstance(name, str)})


def _plain_form(argument: Argument) -> Form:
    """For a bundle that has only the leaves, which is enough where none is nested."""
    try:
        if "." not in argument.path:
            constant = None if argument.tensor or argument.size else ast.literal_eval(argument.value or "")
            return Form(f"builtins:{type(constant).__name__}", repr(constant))
    except (ValueError, SyntaxError):
        pass
    raise NoExample(argument.path)


@dataclasses.dataclass
class _Maker:
    pattern: Mapping[str, Argument]
    sizes: Sizes
    device: torch.device
    made: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)

    def items(self, prefix: str, forms: Sequence[tuple[int | str, Form]]) -> dict[int | str, Any]:
        return {name: self.value(f"{prefix}{name}", form) for name, form in forms}

    def value(self, path: str, form: Form) -> Any:
        argument = self.pattern.get(path)
        if argument and argument.size:
            return evaluate(argument.size, self.sizes)
        if argument and (wanted := argument.tensor):
            shape, stride = layout_at(wanted, self.sizes)
            like = {"dtype": getattr(torch, wanted.dtype), "device": self._device(wanted.device)}
            with torch.inference_mode(form.inference):
                self.made[path] = torch.empty_strided(shape, usual_strides(shape, stride), **like).zero_()
            return self.made.get(form.text, self.made[path])
        if form.type == "builtins:NoneType":
            return None
        if form.type == "builtins:type":
            return _loaded_class(form.text, path)
        return self._instance(_loaded_class(form.type, path), form.text, self.items(f"{path}.", form.items))

    def _instance(self, kind: Any, text: str, items: dict[Any, Any]) -> Any:
        if kind in (int, float, str, bool):
            return text == "True" if kind is bool else kind(text)
        if kind is torch.dtype or kind is torch.device:
            return getattr(torch, text) if kind is torch.dtype else self._device(text)
        if issubclass(kind, enum.Enum):
            return kind[text]
        if issubclass(kind, list | tuple):
            return kind(*items.values()) if hasattr(kind, "_fields") else kind(items.values())
        if issubclass(kind, MutableMapping):
            return kind(**items) if hasattr(kind, "__dataclass_fields__") else kind(items)
        made = kind.__new__(kind)
        for name, item in items.items():
            object.__setattr__(made, name, item)
        return made

    def _device(self, kind: str) -> torch.device:
        return self.device if kind == self.device.type else torch.device(kind)


def _loaded_class(name: str, path: str) -> type:
    """Nothing is imported on a bundle's word."""
    module, _, inside = name.partition(":")
    found = functools.reduce(
        lambda holder, part: getattr(holder, part, None), inside.split("."), sys.modules.get(module)
    )
    if not isinstance(found, type):
        raise NoExample(path)
    return found
