"""Replay: serving a call that is one graph with a CUDA graph of kopt's own.

Such a graph is compiled without torch's CUDA graphs, and Dynamo calls a `ReplayedGraph` in its place. That checks every
input, and replays a recording or makes one. If the model is frozen, `shortcuts` then takes later calls there without
Dynamo. A live model replays only steps on a cache, for which torch would keep a graph at every address that it met.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from kopt._torch.serving.call_overhead import noting_writes
from kopt._torch.serving.cuda_graphs import CudaGraphs, may_capture
from kopt._torch.serving.frames import Frame, Scope, same_global_state
from kopt._torch.serving.static_caches import MOST_MOVES, writes_argument
from kopt._torch.serving.tensors import storage_id
from kopt._torch.serving.tracing import picker
from kopt.runtime.fallback import CurrentCall
from kopt.runtime.recording import Recording
from kopt.runtime.recording_cache import RecordingCache
from kopt.runtime.status import add_reason
from kopt.runtime.stitching import Compiled

# Once caches of one size have come at this many addresses, one recording serves the rest, and copies them in and out.
_MOST_ADDRESSES, _MOST_COPIED_BYTES = 8, 2**28
# A cache that stays gets its own recording once the copies have cost about as much. These need only be roughly right.
_RECORDING_US, _COPIES_US, _COPIED_BYTES_PER_US = 12_000, 50, 2**19
_MOST_LENT_BYTES = 2**20  # of a cache's unmarked tensors that a step only reads, for them to be copied in
_FIRST_PAUSE = 64  # in calls, after a capture has failed. It doubles each time.


class Replayer:
    """What the replayed graphs of one loaded model share. `failed` says at which call each is next recorded."""

    def __init__(self, current: CurrentCall, frozen: bool) -> None:
        self.cache, self.current, self.frozen = RecordingCache(), current, frozen
        self.not_replayed: dict[str, None] = {}
        self.has_accepted = False
        self.failed: dict[ReplayedGraph, float] = {}

    def accept(self, module: fx.GraphModule, inputs: Sequence[Any]) -> "ReplayedGraph | None":
        """Inside a backend, before the graph is compiled. None if it is to take the ordinary path."""
        if not (self.frozen or writes_argument(module)):
            return None
        frame = Frame(module, inputs)
        if frame.obstacle or not (graphs := self.cache.graphs_on(frame.device)):
            self.decline(frame.obstacle or "it is not on a GPU with torch's own allocator")
            return None
        self.has_accepted = True
        return ReplayedGraph(self, graphs, frame)

    def status(self) -> dict[str, Any]:
        cache = self.cache
        return {"replayed": cache.replays, "replay_bytes": cache.nbytes, "not_replayed": tuple(self.not_replayed)}

    def decline(self, reason: str) -> None:
        add_reason(self.not_replayed, f"A call is not replayed, because {reason}.")

    def note_limit(self) -> None:
        reason = f"A step runs without a CUDA graph, because torch has recorded it for {MOST_MOVES} other caches."
        add_reason(self.not_replayed, f"{reason} Reuse a cache and reset it.")


class ReplayedGraph:
    """A recording is given the inputs at `given`. Among those, it writes `written` and leaves `placed` where they are.

    The other tensors are the model's, and it only reads them.
    """

    has_own_outputs = True

    def __init__(self, replayer: Replayer, graphs: CudaGraphs, frame: Frame) -> None:
        self._replayer, self.graphs, self.frame = replayer, graphs, frame
        self.given: list[int] | None = None  # until the first run has shown what it writes
        self._last_copied: object = None
        self._calls, self._pause = 0, _FIRST_PAUSE

    def around(self, code: Compiled) -> "ReplayedGraph":
        self._code = code
        self.frame.watch(self._replayer.frozen)
        return self

    def __call__(self, *args: Any) -> Any:
        replayer = self._replayer
        if self.given is None:
            return self._first_run(args)
        self._calls += 1
        if self._has_failed() or self.graphs.in_users_capture() or not may_capture.get():
            return self._code(*args)
        outputs, recording = self._replay_or_record(args, self.given)
        if replayer.frozen and not self._has_failed():
            replayer.current.graph = self, recording, args
        return outputs

    @functools.cached_property
    def read(self) -> Callable[[Scope], tuple[tuple[Any, ...], ...]]:
        """Fetches a call's numbers, its counters, and its tensors: those that a recording is given, then the unread."""
        frame = self.frame
        counters, given = ([frame.inputs[i] for i in positions] for positions in (frame.counted, self.given or ()))
        return frame.reader(frame.numbers, counters, [*given, *frame.unread])

    def _has_failed(self) -> bool:
        return self._calls < self._replayer.failed.get(self, 0)

    def _first_run(self, args: Sequence[Any]) -> Any:
        with noting_writes() as noted:
            outputs = self._code(*args)
        inputs = self.frame.inputs
        storages = {i: storage_id(args[i]) for i, one in enumerate(inputs) if one.is_tensor}
        noted |= {storage for i, storage in storages.items() if inputs[i].written}
        written = {i for i, storage in storages.items() if storage in noted}
        given = [i for i in storages if i in written or not inputs[i].promised]
        caches = {inputs[i].argument for i in written} - {None}
        loose = [i for i in given if inputs[i].argument and i not in written and not inputs[i].static]
        # What a cache only lends to this graph stays in place with it, unless that is little, such as the last token.
        lent = [i for i in loose if inputs[i].argument in caches]
        copied = set(loose).difference(lent if sum(args[i].nbytes for i in lent) > _MOST_LENT_BYTES else ())
        self._movable = [i for i in given if inputs[i].argument in caches and i not in copied]
        self._fixed = picker([i for i in storages if i not in copied and i not in self._movable])
        # The guards hold the other sizes.
        self._sized = picker([i for i, one in enumerate(inputs) if one.varies and i not in self.frame.counted])
        self.placed = [n for n, i in enumerate(given) if i not in copied]
        self.written = {n for n, i in enumerate(given) if i in written}
        self._shares_memory = len(written) > len({storages[i] for i in written})
        self.given = given
        if may_capture.get():
            self._replayer.cache.meet(*self._key(args))
        return outputs

    def _key(self, args: Sequence[Any]) -> tuple[object, object]:
        """All that a recording fixes: sizes and the addresses that seldom change, and then those of caches."""
        fixed = tuple(map(Tensor.data_ptr, self._fixed(args)))
        return (self, _layouts(self._sized(args)), fixed), tuple([args[i].data_ptr() for i in self._movable])

    def _replay_or_record(self, args: Sequence[Any], given: list[int]) -> tuple[Any, Recording | None]:
        cache, current = self._replayer.cache, self._replayer.current
        sizes, addresses = key = self._key(args)
        recording, stays = cache.recordings.get(key), False
        if not recording and (recording := cache.recordings.get((sizes, None))):
            stays = recording.left <= 0
            if stays or addresses != self._last_copied:
                recording.left = self._worth_of_recording(args)
            self._last_copied = addresses
        if recording and not stays:
            current.path = recording.path
            outputs = cache.replay(self.graphs, recording, [args[i] for i in given])
            if counters := self.frame.counters:
                counters.mend(outputs, [args[i] for i in counters.positions])
            return outputs, recording
        again, places = cache.meet(sizes, addresses)
        may_move = self._cache_bytes(args) <= _MOST_COPIED_BYTES and not self._shares_memory
        moves = places > _MOST_ADDRESSES and may_move and not stays
        tensors = [args[i] for i in given]
        unchanged, layouts = same_global_state(), _layouts(tensors)
        outputs = self._code(*args)  # which is this call's answer, since a capture runs nothing
        if not (unchanged() and _layouts(tensors) == layouts and self._key(args) == key):
            self._fail("its graph changes a global mode, or an input's shape or memory", math.inf)
        elif again or moves or stays:
            key = sizes, None if moves else addresses
            copied = [n for n, i in enumerate(given) if n not in self.placed or (moves and i in self._movable)]

            def make() -> Recording:
                captured = self.graphs.capture(self._code, args, [given[n] for n in copied])
                left = self._worth_of_recording(args) if moves else math.inf
                return Recording(captured, copied, self.written, current.path, left)

            try:
                cache.record(self.graphs, key, make)
            except Exception as error:  # noqa: BLE001 - whatever it is, the code still works without a CUDA graph
                self._fail(f"its capture failed ({type(error).__name__}: {error!s:.200})", self._pause)
                self._pause *= 2
        return outputs, cache.recordings.get(key)

    def _worth_of_recording(self, args: Sequence[Any]) -> int:
        """In replays that copy the cache."""
        return _RECORDING_US // (_COPIES_US + self._cache_bytes(args) // _COPIED_BYTES_PER_US)

    def _cache_bytes(self, args: Sequence[Any]) -> int:
        return sum(args[i].nbytes for i in self._movable)

    def _fail(self, reason: str, calls: float) -> None:
        self._replayer.failed[self] = self._calls + calls
        self._replayer.decline(reason)


def _layouts(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([(x.shape, x.stride()) if isinstance(x, Tensor) else x for x in values])
