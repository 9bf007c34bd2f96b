"""A model's switches: the flags and names in its modules that a workload may set between calls, as `eval()` does."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from kopt.graph.weights import held_modules


class Switches:
    """As they are when this is made."""

    def __init__(self, model: Any) -> None:
        modules = (module for _, outer in held_modules(model) for module in outer.modules())
        self._found = [(x, name, _copy(value)) for x in modules for name, value in vars(x).items() if _is_switch(value)]
        self.values = tuple(tuple(value) if isinstance(value, list) else value for _, _, value in self._found)
        self.training = isinstance(model, torch.nn.Module) and model.training

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module, name, value in self._found:
                if name in vars(module) and not (_is_switch(now := vars(module)[name]) and now == value):
                    stack.callback(vars(module).__setitem__, name, now)
                    vars(module)[name] = _copy(value)
            yield


def _is_switch(value: Any) -> bool:
    """A list holds names, such as those of the active adapters."""
    return isinstance(value, bool | str) or (
        type(value) is list and 0 < len(value) < 8 and {*map(type, value)} == {str}
    )


def _copy(value: Any) -> Any:
    return list(value) if isinstance(value, list) else value
