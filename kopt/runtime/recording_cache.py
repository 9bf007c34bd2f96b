"""The recordings that a loaded model keeps, and the limits on their number, their memory and the time to make them."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kopt._torch.serving.cuda_graphs import CudaGraphs
from kopt.runtime.recording import Recording

_MOST_RECORDINGS = 128
# Past that many, a recording must be earned, by replays that have saved its cost or by calls that dwarf it.
_REPLAYS_EACH, _CALLS_EACH = 8, 128
_MOST_SIZES, _MOST_ADDRESSES = 1024, 64  # that are remembered of calls with no recording
_POOL_GROWTH, _POOL_SLACK = 3, 2**26  # the blocks that small calls have left are of no use to a larger one


class RecordingCache:
    """`on_drop` is called whenever a recording goes."""

    def __init__(self) -> None:
        self.recordings: dict[object, Recording] = {}
        self.replays = 0
        self.on_drop: Callable[[], None] = lambda: None
        self._lock = threading.Lock()
        self._devices: dict[torch.device, CudaGraphs] = {}
        self._pool_bytes: dict[CudaGraphs, int] = {}
        self._met: dict[int, dict[int, None]] = {}
        self._recorded = self._other_calls = self._largest = 0

    @property
    def nbytes(self) -> int:
        return sum(self._pool_bytes.values())

    def graphs_on(self, device: torch.device) -> CudaGraphs | None:
        if device not in self._devices and CudaGraphs.serves(device):
            self._devices[device] = CudaGraphs(device)
        return self._devices.get(device)

    def replay(self, graphs: CudaGraphs, recording: Recording, tensors: Sequence[torch.Tensor]) -> list[Any]:
        with self._lock:
            graphs.enter()
            try:
                return recording.replay(tensors)
            finally:
                graphs.leave()
                recording.used = self.replays = self.replays + 1

    def meet(self, sizes: object, addresses: object) -> tuple[bool, int]:
        """Notes a call that has no recording. Has it come before, and at how many addresses have its sizes come?"""
        with self._lock:
            if len(self._met) >= _MOST_SIZES:
                del self._met[next(iter(self._met))]
            met = self._met.setdefault(hash(sizes), {})
            again, met[hash(addresses)] = hash(addresses) in met, None
            if len(met) > _MOST_ADDRESSES:
                del met[next(iter(met))]
            self._other_calls += 1
            return again, len(met)

    def record(self, graphs: CudaGraphs, key: object, make: Callable[[], Recording]) -> None:
        """Unless too many have been made of late. Raises what the capture does."""
        with self._lock:
            earned = self.replays // _REPLAYS_EACH + self._other_calls // _CALLS_EACH
            if key in (kept := self.recordings) or self._recorded >= _MOST_RECORDINGS + earned:
                return
            self._recorded += 1
            try:
                kept[key] = make()
            except BaseException:
                self._renew()
                raise
            kept[key].used = self.replays + 1
            if len(kept) > _MOST_RECORDINGS:
                del kept[min(kept, key=lambda one: kept[one].used)]
                self.on_drop()
            size = graphs.nbytes()
            self._largest = max(self._largest, size - self._pool_bytes.get(graphs, 0))
            self._pool_bytes = self._pool_bytes | {graphs: size}
            if size > _POOL_GROWTH * self._largest + _POOL_SLACK:
                kept.clear()
                self._renew()

    def forget(self) -> None:
        """Drops every recording. The store asks for this when it frees prepared weights."""
        self.recordings = {}
        self.on_drop()

    def _renew(self) -> None:
        self.forget()
        self._pool_bytes = {}
        for graphs in self._devices.values():
            graphs.renew()
