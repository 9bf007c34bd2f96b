"""Taking a frozen call straight to its recording, past routing, Dynamo and the guards on the model.

A shortcut is made from a call that has passed all of those, and lasts until the model may have changed. The user says
so with `refresh`. The model's own Python can change it too, so any call that is not one pure graph ends all shortcuts.
A method such as `generate` can do so between calls, so there only a run of equal steps on one state takes them,
within one call of the method. A graph with counters changes an object that the model may hold too, so its shortcuts
never last beside another graph's.
"""

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from kopt._torch.serving.tensors import same_tensors
from kopt._torch.serving.tracing import picker
from kopt.runtime.recording import Recording
from kopt.runtime.replay import ReplayedGraph, Replayer
from kopt.runtime.status import CallPath

_MOST_SHORTCUTS = 1024  # to one graph
_pointer = Tensor.data_ptr


class _Shortcut(NamedTuple):
    """`weights` keeps their memory, so that a forgotten `refresh` gives a stale answer and no illegal access."""

    fits: Callable[..., bool]
    recording: Recording
    weights: list[Any]


class _ToGraph:
    """The shortcuts to one graph, by the numbers and addresses that a call brings."""

    def __init__(self, graph: ReplayedGraph) -> None:
        self.graph, self.frame, self.read, self.placed = graph, graph.frame, graph.read, picker(graph.placed)
        self.shortcuts: dict[object, _Shortcut] = {}


class Shortcuts:
    """For one loaded model. `thread` is 0 for a call that the user makes, and else that of the method which does."""

    def __init__(self, replayer: Replayer) -> None:
        self._current, self.cache = replayer.current, replayer.cache
        self.cache.on_drop = self.forget
        self._ready: dict[int, dict[object, list[_ToGraph]]] = {}
        self._counting: ReplayedGraph | None = None

    def forget(self) -> None:
        self._ready = {}

    def interrupt(self, thread: int) -> None:
        """A method that runs on this thread may change the model."""
        self._ready.pop(thread, None)
        self._ready.pop(0, None)

    def take(
        self, router: object, thread: int, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[CallPath, Any] | None:
        """The call's path and its result, or None with nothing done."""
        for way in self._ready.get(thread, {}).get(router, ()):
            frame, graphs = way.frame, way.graph.graphs
            if frame.holds(scope := {"args": args, "kwargs": kwargs, "model": frame.model}):
                numbers, counters, tensors = way.read(scope)
                found = way.shortcuts.get((numbers, *map(_pointer, way.placed(tensors))))
                if found and found.recording.left > 0 and found.fits(*tensors) and not graphs.in_users_capture():
                    outputs = self.cache.replay(graphs, found.recording, tensors)
                    if frame.counters:
                        frame.counters.mend(outputs, counters)
                    return found.recording.path, frame.finish(args, kwargs, outputs)
        return None

    def learn(
        self, run: Callable[..., Any], router: object, thread: int, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Makes a call through Dynamo, and a shortcut for the next like it."""
        ready, current = self._ready, self._current
        if thread:
            self.interrupt(thread)
        current.graph = None
        try:
            result = run(*args, **kwargs)
        finally:
            ran, current.graph = current.graph, None
            counting = ran[0] if ran and ran[0].frame.counters else None
            if ran is None or counting is not self._counting:
                self._counting = counting
                self.forget()
        if ran and ran[1] and (ran[0].written or not thread):
            # If all was forgotten meanwhile, `ready` is no longer in use.
            with contextlib.suppress(NameError):  # an input that only Dynamo's own code can fetch
                _add(ready.setdefault(thread, {}), router, *ran, args, kwargs)
        return result


def _add(
    ready: dict[object, list[_ToGraph]],
    router: object,
    graph: ReplayedGraph,
    recording: Recording,
    inputs: Sequence[Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> None:
    frame, ways = graph.frame, ready.get(router, [])
    if not frame.holds(scope := {"args": args, "kwargs": kwargs, "model": frame.model}):
        return
    way = next((one for one in ways if one.graph is graph), None) or _ToGraph(graph)
    numbers, _, tensors = way.read(scope)
    if frame.counters:  # the call may have set them since
        numbers = tuple(inputs[frame.inputs.index(one)] for one in frame.numbers)
    # Dynamo converts some values on their way to the graph, such as a NumPy array.
    if not all(map(operator.is_, tensors, [inputs[i] for i in graph.given or ()])):
        return
    if len(way.shortcuts) >= _MOST_SHORTCUTS:
        way.shortcuts.clear()
    weights = [
        x.untyped_storage() for x, one in zip(inputs, frame.inputs, strict=True) if one.promised and one.is_tensor
    ]
    way.shortcuts[numbers, *map(_pointer, way.placed(tensors))] = _Shortcut(same_tensors(tensors), recording, weights)
    ready[router] = [way, *(one for one in ways if one is not way)]
