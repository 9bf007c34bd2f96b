"""Running a workload once, to record how it calls the model's outermost modules."""

import contextlib
import functools
import itertools
import random
import threading
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest import mock

import torch
from msgspec import structs

from kopt._torch.serving.compiled_module import OptimizedModule
from kopt.bundle.differences import difference
from kopt.bundle.schema import Argument, Mode
from kopt.capture.blame import blame
from kopt.capture.listing import listed_arguments
from kopt.capture.switches import Switches
from kopt.capture.writes import probe
from kopt.errors import SpecError
from kopt.graph import tensors
from kopt.graph.weights import is_holder
from kopt.runtime.entry_points import entry_paths, key_of
from kopt.runtime.examples import current_mode
from kopt.runtime.resizing import with_leaves, with_usual_batch_strides
from kopt.runtime.snapshot import Snapshot
from kopt.runtime.views import Views
from kopt.spec import Call

MOST_KINDS, MOST_CALLS = 32, 20_000
NUMBER = -1  # in place of an axis
_DRAWN = 3  # the calls of a kind that are kept at random, besides those with the least sizes

Row = tuple[int, ...]


class Slot(NamedTuple):
    """Where a call has a size: along an axis of a tensor, or as a whole number."""

    path: str
    axis: int
    is_stride: bool = False


@dataclass
class Kind:
    """Recorded calls that differ only in their sizes. A row holds a call's value at each slot."""

    entry: str
    target: Callable[..., Any]
    mode: Mode
    switches: Switches
    first: tuple[Argument, ...]
    slots: list[Slot]
    rows: dict[Row, None] = field(default_factory=dict)
    count: int = 0
    _drawn: dict[int, tuple[Row, Call]] = field(default_factory=dict)
    _least: dict[int, tuple[Row, Call]] = field(default_factory=dict)

    @property
    def calls(self) -> list[Call]:
        """Copies of a few, from the smallest to the largest."""
        kept = {id(call): (sum(row), call) for row, call in (*self._least.values(), *self._drawn.values())}
        return [call for _, call in sorted(kept.values(), key=lambda pair: pair[0])]

    def add(self, row: Row, call: Call, chance: random.Random) -> None:
        """A call with the least size is kept, since repeating it gives valid positions where cutting may not."""
        self.rows[row] = None
        self.count += 1
        lower = [i for i, value in enumerate(row) if i not in self._least or value < self._least[i][0][i]]
        place = self.count - 1 if self.count <= _DRAWN else chance.randrange(self.count)
        if lower or place < _DRAWN:
            kept = row, with_leaves(call, _copied)
            self._least |= dict.fromkeys(lower, kept)
            self._drawn |= {place: kept} if place < _DRAWN else {}

    def forget(self, paths: Collection[str]) -> None:
        """Takes these whole numbers out."""
        kept = [slot.path not in paths for slot in self.slots]
        self.first = tuple(argument for argument in self.first if argument.path not in paths)
        self.slots = list(itertools.compress(self.slots, kept))
        self.rows = {tuple(itertools.compress(row, kept)): None for row in self.rows}

    def arguments(self, row: Sequence[int | str]) -> tuple[Argument, ...]:
        """The first call's, with these sizes or expressions."""
        values = iter(row)

        def changed(argument: Argument) -> Argument:
            if tensor := argument.tensor:
                shape, stride = (tuple(next(values) for _ in tensor.shape) for _ in range(2))
                return structs.replace(argument, tensor=structs.replace(tensor, shape=shape, stride=stride))
            if not is_size(argument):
                return argument
            text = {"size" if isinstance(value := next(values), str) else "value": str(value)}
            return Argument(argument.path, inner=argument.inner, **text)  # type: ignore[arg-type]

        return tuple(map(changed, self.first))


@dataclass(frozen=True)
class Recording:
    """`written` names the model's tensors that the workload writes."""

    kinds: list[Kind]
    written: set[str]


def record(model: Any, workload: Callable[[Any], Any]) -> Recording:
    """The model is left as it was found."""
    recorder = _Recorder(model)

    def run() -> None:
        with blame("The workload fails"), recorder.watching():
            workload(recorder.stand_in())

    written = probe(Snapshot(model, Call()), run)
    if recorder.fault:  # a thread of the workload's, or its own `except`, may have swallowed it
        raise recorder.fault
    if not recorder.kinds:
        raise SpecError(
            "The workload called no module of the model. Have it use the model that it is given, as in "
            "`lambda model: model.generate(prompt)`, and run to its end: it may not be a generator or a coroutine."
        )
    return Recording(list(recorder.kinds.values()), written)


def is_size(argument: Argument) -> bool:
    """Whether it is a whole number that a range could hold."""
    return bool(argument.value and argument.value.isdigit() and argument.value != "0")


def sizes_in(arguments: Sequence[Argument]) -> Iterator[tuple[Slot, int]]:
    for argument in arguments:
        if tensor := argument.tensor:
            for is_stride, values in enumerate((tensor.shape, tensor.stride)):
                yield from ((Slot(argument.path, axis, bool(is_stride)), int(x)) for axis, x in enumerate(values))
        elif is_size(argument):
            yield Slot(argument.path, NUMBER), int(argument.value or 0)


def outline(argument: Argument) -> object:
    """All of it but its sizes. An empty axis is no size."""
    if tensor := argument.tensor:
        return argument.path, tensor.dtype, tensor.device, tuple(size == 0 for size in tensor.shape)
    return argument.path, None if is_size(argument) else argument.value


def gaps(arguments: Sequence[Argument]) -> tuple[object, ...]:
    """For each tensor in an object that is cut from a longer one, that length, or the path of a number that equals it.

    A cache with a sliding window is whole at first, then cut from the prompt's keys, and then from the window's.
    """
    numbers = {int(x.value or 0): x.path for x in reversed(arguments) if is_size(x) and x.inner}
    found = []
    for tensor in (x.tensor for x in arguments if x.tensor and x.inner):
        axes = sorted((int(step), int(size)) for step, size in zip(tensor.stride, tensor.shape, strict=True) if step)
        lengths = [outer // step for (step, size), (outer, _) in itertools.pairwise(axes) if outer != step * size]
        found += [numbers.get(length, length) for length in lengths[:1]]
    return tuple(found)


class _Recorder:
    def __init__(self, model: Any) -> None:
        self._model, self._lock, self._chance, self._count = model, threading.Lock(), random.Random(0), 0
        self._paths = entry_paths(model) | {key_of(model): ""}
        self._running: set[object] = set()
        self.kinds: dict[object, Kind] = {}
        self.fault: SpecError | None = None

    def stand_in(self) -> Any:
        if isinstance(self._model, torch.nn.Module) or is_holder(self._model):
            return Views(self._on_call).of(self._model)
        return lambda *args, **kwargs: self._on_call(self._model, args, kwargs)

    def watching(self) -> contextlib.AbstractContextManager[Any]:
        """For calls of the model's modules that go round the stand-in. They would go round a loaded model too."""
        usual = torch.nn.Module.__call__

        def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self._running:
                return usual(module, *args, **kwargs)
            if isinstance(module, OptimizedModule):  # which the user has compiled already
                return self._run(functools.partial(usual, module), args, kwargs)
            if (path := self._paths.get(key_of(module))) is not None and not _is_cached_property():
                self.fault = self.fault or SpecError(
                    f"The workload calls {path or 'the model'} without going through its own argument, as by a global "
                    "variable, so a loaded model could not serve that call. Have it use the model that it is given, "
                    "and have that reach its modules by its attributes."
                )
            return usual(module, *args, **kwargs)

        return mock.patch.object(torch.nn.Module, "__call__", call)

    def _on_call(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._lock:
            try:
                self._add(target, with_usual_batch_strides(Call, *args, **kwargs))
            except SpecError as error:
                self.fault = self.fault or error
                raise
        return self._run(target, args, kwargs)

    def _run(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._running.add(token := object())
        try:
            return target(*args, **kwargs)
        finally:
            self._running.remove(token)

    def _add(self, target: Any, call: Call) -> None:
        if (entry := self._paths.get(key_of(target))) is None:
            raise SpecError(
                f"The workload calls a {type(target).__name__} that is not among the model's modules at its start. "
                "Make it an attribute of the model before you build."
            )
        self._count += 1
        if self._count > MOST_CALLS:
            raise SpecError(f"The workload makes over {MOST_CALLS:,} calls. Shorten it: a few requests are enough.")
        arguments, mode, switches = listed_arguments(call, scalars=True), current_mode(), Switches(target)
        sizes = dict(sizes_in(arguments))
        if (key := (entry, mode, switches.values, gaps(arguments), *map(outline, arguments))) not in self.kinds:
            self._refuse_too_many(entry, arguments)
            self.kinds[key] = Kind(entry, target, mode, switches, arguments, list(sizes))
        self.kinds[key].add(tuple(sizes.values()), call, self._chance)

    def _refuse_too_many(self, entry: str, arguments: tuple[Argument, ...]) -> None:
        if len(self.kinds) >= MOST_KINDS:
            if len({gaps(kind.first) for kind in self.kinds.values()}) > MOST_KINDS // 2:
                raise SpecError(
                    f"The workload makes over {MOST_KINDS} distinct calls, because it keeps cutting a cache back, as "
                    "speculative decoding does. No range holds such calls, so leave them out of the workload."
                )
            others = [
                (kind.first, ()) for kind in self.kinds.values() if kind.entry == entry and kind.first != arguments
            ]
            why = difference(others, arguments) if others else f"it is a call of {entry or 'the model'}"
            raise SpecError(
                f"The workload makes over {MOST_KINDS} distinct calls, which differ in more than their sizes. For the "
                f"last, {why}. Pass a value that varies as a tensor, or have the workload make fewer kinds of call."
            )


def _is_cached_property() -> bool:
    """Whether one is being computed. That happens once, and on the model itself."""
    return any(frame.f_code is functools.cached_property.__get__.__code__ for frame, _ in traceback.walk_stack(None))


def _copied(path: str, value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if isinstance(value, torch.nn.Parameter) or not tensors.is_plain(value):
        return value
    with torch.inference_mode(value.is_inference()):
        return tensors.copy(value)
