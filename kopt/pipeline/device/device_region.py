"""A region on a worker's device: its captured inputs, Inductor's code for it, and timing against that."""

import contextlib
import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kopt._torch.building.parallel_tuning import tune
from kopt._torch.serving import inductor
from kopt._torch.serving.cuda_graphs import CudaGraphs
from kopt.bundle.compat import uses_cuda_graphs
from kopt.bundle.schema import Timing
from kopt.capture import tensor_files
from kopt.gates.harness.region_runs import own_copies
from kopt.gates.region import RegionGate
from kopt.gates.static import split_inputs
from kopt.graph.environment import set_precision
from kopt.graph.rebuild import to_module
from kopt.graph.replacement import LoadedReplacement
from kopt.graph.tensors import copy
from kopt.graph.trace import AtenGraph
from kopt.pipeline.device.schema import RegionInputs
from kopt.profile.timing import Clock, compare, device_times, restored_device_times
from kopt.runtime.prepared import WeightStore
from kopt.runtime.stitching import PlacedReplacement, compile_stitched
from kopt.workers.device import is_usable, lock_for
from kopt.workers.job import retire

_FEW_PAIRS, _ENOUGH_PAIRS = 7, 21
_MANY_NODES, _COMPILERS = 600, 4  # from there on, Inductor's pool of compilers repays its start


class DeviceRegion:
    """Make it and use it while holding the device."""

    def __init__(self, region: RegionInputs, device: torch.device) -> None:
        self.origin, self.graph, self.device = region, region.graph, device
        self.frozen = region.settings.frozen
        with lock_for(device).released():
            contents = [tensor_files.read(path) for path in region.files]
        self.inputs = [tensor_files.restore(raw, self.graph.tensor(i), device) for i, raw in enumerate(contents)]
        self._working = own_copies(self.graph, self.inputs)
        self._as_graph = uses_cuda_graphs(region.settings.compile) and CudaGraphs.serves(device)
        self._config = inductor.config_for(region.settings.compile) | {"triton.cudagraphs": False}
        if device.type == "cuda" and len(self.graph.nodes) > _MANY_NODES:
            self._config["compile_threads"] = _COMPILERS

    @functools.cached_property
    def baseline(self) -> Callable[..., Any]:
        return self.compile(None)

    @functools.cached_property
    def gate(self) -> RegionGate:
        settings = self.origin.settings
        return RegionGate(self.graph, self.inputs, self.baseline, settings.seed, settings.tolerance)

    def compile(self, replacement: LoadedReplacement | None, store: WeightStore | None = None) -> Callable[..., Any]:
        placed = [PlacedReplacement(replacement, self.graph.inputs, self.graph.outputs)] if replacement else []
        # A candidate's ATen ops will fuse with their neighbours in the model, so tuning them here would be wasted.
        untuned = {"coordinate_descent_tuning": False, "max_autotune_pointwise": False} if replacement else {}
        return self.stitched(placed, store, untuned)

    def stitched(
        self, placed: Sequence[PlacedReplacement], store: WeightStore | None = None, config: Mapping[str, Any] = {}
    ) -> Callable[..., Any]:
        module = to_module(self.graph)
        source = AtenGraph(module, self.graph, list(module.graph.nodes), self.inputs, self.inputs, ())
        store = store or WeightStore(frozen=self.frozen)
        compiled = compile_stitched(source, placed, store, self._config | dict(config))
        tune(lambda: compiled(*self.restored()))
        return compiled

    def restored(self) -> list[torch.Tensor]:
        """The inputs for one run. A region that advances a cache would otherwise overrun it."""
        for i in self.graph.written:
            self._working[i].copy_(self.inputs[i])
        return self._working

    def time_against_baseline(self, stitched: Callable[..., Any], closely: bool = False) -> Timing:
        """A slow region gets so few pairs that the interval spans them all, and one stall would hide any gain."""
        fns = self._as_served([self.baseline, stitched])
        timing = compare(*self._times(fns, seconds=0.1, least=_ENOUGH_PAIRS if closely else _FEW_PAIRS))
        if timing.low <= 1 < timing.speedup and len(timing.kopt_ms) < _ENOUGH_PAIRS:
            return compare(*self._times(fns, seconds=0.1, least=_ENOUGH_PAIRS))
        return timing

    def eager_ms(self, replacement: LoadedReplacement) -> float:
        data, weights = split_inputs(self.graph, self._working)
        # Nothing has shown yet that `prepare` leaves the weights alone, and later candidates share them.
        run = functools.partial(replacement.run, data, replacement.prepare(list(map(copy, weights))))
        return statistics.median(self._times([run], seconds=0.02, least=3)[0])

    def _as_served(self, codes: Sequence[Callable[..., Any]]) -> Sequence[Callable[[], object]]:
        """A CUDA graph shortens each gap between launches, so without one, fewer launches would seem to gain more."""
        if self._as_graph:
            graphs = CudaGraphs(self.device)
            with contextlib.suppress(RuntimeError):  # some code cannot be captured
                return [graphs.capture(code, self._working, ())[0] for code in codes]
        return [functools.partial(code, *self._working) for code in codes]

    def _times(self, fns: Sequence[Callable[[], object]], seconds: float, least: int) -> list[list[float]]:
        if not self.graph.written:
            return device_times(self.device, fns, seconds, least)
        return restored_device_times(Clock(self.device), fns, self.restored, seconds, least)


_last: DeviceRegion | None = None


def device_region(region: RegionInputs, device: torch.device) -> DeviceRegion:
    """The last region is kept, since its next candidate will need the same baseline and references."""
    global _last
    if _last is None or _last.origin != region:
        forget_region()  # before this one is loaded
        _last = DeviceRegion(region, device)
    return _last


def forget_region() -> None:
    global _last
    _last = None


def make_room(device: torch.device) -> None:
    """A large region is not kept, since other workers need the memory."""
    if device.type == "cuda" and torch.cuda.memory_allocated() > torch.cuda.mem_get_info()[1] // 16:
        forget_region()


def recover(device: torch.device) -> None:
    """After an error, the kept region is dropped, and so is this worker if its device no longer works."""
    if device.type == "cuda" and not is_usable(device):
        retire()
    forget_region()


def device_of(region: RegionInputs) -> torch.device:
    """The region's device, with this process set to the model's precision flags."""
    environment = region.target.environment
    set_precision(environment.device, environment.precision)
    return torch.device("cuda", region.target.index) if environment.device == "cuda" else torch.device("cpu")
