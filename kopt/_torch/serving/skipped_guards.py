"""Making it safe for Dynamo to skip guards, as torch 2.11 does by default.

It skips those below a module while none of the dicts there has changed, which saves over half of a call's guards. But
`nonlocal`, a new `__class__` and a tensor's new `.data` change no dict. Looking for just those costs far less.
"""

import contextlib
import functools
import operator
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch._dynamo.source import GlobalStateSource
from torch._guards import Guard

from kopt._torch.serving.tensors import is_strided, same_tensors
from kopt._torch.serving.tracing import picker, stand_ins

NO_SKIPPING = {"use_recursive_dict_tags_for_guards": False, "skip_tensor_guards_with_matching_dict_tags": False}
ONLY_TRACED_MODULES = {"max_saved_pointers_for_recursive_dict_tags_check": 1}


class SkippedGuards:
    """Make it inside a backend, and keep it for as long as the graph. Dynamo's caches would keep it for ever."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.failed = False
        self._modules: list[weakref.ref[nn.Module]] = []
        self._classes: list[type] = []
        self._cells: list[tuple[types.CellType, object]] = []
        self._fixed = picker([i for i, fake in enumerate(stand_ins(module)) if _has_fixed_layout(fake)])
        self._fit: Callable[..., bool] | None = None
        guards = torch._guards.TracingContext.get().guards_context.dynamo_guards
        sources = [guard.originating_source for guard in guards]
        guards.add(GlobalStateSource().make_guard(functools.partial(_install, weakref.ref(self), sources)))

    def fit(self, inputs: Sequence[Any]) -> bool:
        """Whether the graph's tensors are of the kinds that it was first given. If not, it is never chosen again."""
        tensors = self._fixed(inputs)
        self._fit = self._fit or same_tensors(tensors)
        self.failed |= not (fits := self._fit(*tensors))
        return fits

    def watch(self, values: Sequence[Any]) -> None:
        modules = [x for x in values if isinstance(x, nn.Module)]
        self._modules, self._classes = list(map(weakref.ref, modules)), list(map(type, modules))
        self._cells = [(x, _contents(x)) for x in values if type(x) is types.CellType]

    def hold(self) -> bool:
        """Dynamo asks this before it comes to any module. After a change, its own guards on them run in every call."""
        modules = list(map(operator.call, self._modules))
        if list(map(type, modules)) != self._classes or any(_contents(x) is not old for x, old in self._cells):
            for module in modules:
                if module is not None:  # an equal value in its dict is a change for Dynamo, and for nobody else
                    vars(module)["_non_persistent_buffers_set"] = set(module._non_persistent_buffers_set)
            self.watch(())
        return not self.failed


def is_skipped_guards(guard: Guard) -> bool:
    return getattr(guard.create_fn, "func", None) is _install


def _install(this: "weakref.ref[SkippedGuards]", sources: list[Any], builder: Any, guard: Guard) -> None:
    def hold(scope: object) -> bool:
        return (own := this()) is not None and own.hold()

    if own := this():
        own.watch(list({id(x): x for x in _below_modules(sources, builder)}.values()))
    builder.guard_manager.root.add_lambda_guard(hold, ["the tensors have kept their dtypes and layouts"], None)


def _below_modules(sources: list[Any], builder: Any) -> Iterator[Any]:
    """The modules on the way to these sources, and the values on the way from there."""
    seen: dict[Any, bool] = {}
    for source in sources:
        path = []
        while source is not None and source not in seen:
            path.append(source)
            source = getattr(source, "base", None)
        below = seen.get(source, False)
        for step in reversed(path):
            value = None
            with contextlib.suppress(Exception):  # some sources, such as the global state's, name no value
                value = builder.get(step)
            seen[step] = below = below or isinstance(value, nn.Module)
            if below:
                yield value


def _has_fixed_layout(fake: Any) -> bool:
    """Dynamo never skips a tensor whose sizes vary."""
    return is_strided(fake) and all(type(size) is int for size in (*fake.shape, *fake.stride()))


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # the variable is unbound
        return cell
