"""Capturing and launching CUDA graphs. All of replay that needs a GPU is here."""

import contextlib
import contextvars
import functools
import gc
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from kopt._torch.serving.tensors import borrowed, in_new_memory

# A function that launches the graph, the inputs that were given memory of their own, and the outputs.
Captured = tuple[Callable[[], None], list[torch.Tensor], list[Any]]

may_capture = contextvars.ContextVar("may_capture", default=True)  # not while kernels are still to be tuned
_DEFAULT_STREAM = 0
_one_capture = threading.Lock()  # torch allows one at a time
_abandoned: list[torch.cuda.CUDAGraph] = []


class CudaGraphs:
    """The graphs of one model on one GPU. Their inputs, outputs and temporaries all overlap in one pool.

    So the caller holds a lock from `enter` to `leave`, and copies the inputs in and the outputs out between the two.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._index, self._pool = device, device.index, torch.cuda.graph_pool_handle()
        self._first: torch.cuda.CUDAGraph | None = None  # a pool that has lost all its graphs cannot be used again
        self._last, self._stream, self._done = _DEFAULT_STREAM, torch.cuda.default_stream(device), torch.cuda.Event()

    @staticmethod
    def serves(device: torch.device) -> bool:
        """Another allocator would not keep the pool's memory in place."""
        return device.type == "cuda" and torch.cuda.get_allocator_backend() == "native"

    def in_users_capture(self) -> bool:
        on_default = torch._C._cuda_getCurrentRawStream(self._index) == _DEFAULT_STREAM
        return not on_default and torch.cuda.is_current_stream_capturing()

    def enter(self) -> None:
        """Puts what the current stream does next after the last replay."""
        if (current := torch._C._cuda_getCurrentRawStream(self._index)) != self._last:
            self._mark_default_stream()
            self._last, self._stream = current, torch.cuda.current_stream(self._device)
            self._stream.wait_event(self._done)

    def leave(self) -> None:
        """Later, the stream might be capturing or destroyed. The default one cannot be, so its event can wait."""
        if self._last != _DEFAULT_STREAM:
            self._done.record(self._stream)

    def capture(self, code: Callable[..., Any], args: Sequence[Any], copied: Sequence[int]) -> Captured:
        """Runs no kernel. The code must just have run on this thread, which has its own cuBLAS and cuDNN handles."""
        with _one_capture, torch.cuda.device(self._device), torch.cuda.stream(_capture_stream(self._index)), _apart():
            pool = self._pool
            try:
                return self._capture(code, args, copied, _spare_generator(self._index))
            except RuntimeError:
                if self._pool is not pool:
                    raise
            # The code may draw random numbers, or need memory that the allocator cannot free during a capture.
            self._drain()
            return self._capture(code, args, copied, contextlib.nullcontext())

    def nbytes(self) -> int:
        segments = torch.cuda.memory_snapshot(self._pool, include_traces=False)
        return sum(one["total_size"] for one in segments if tuple(one["segment_pool_id"]) == tuple(self._pool))

    def renew(self) -> None:
        """Starts another pool. The old one is freed, if the caller has dropped its graphs."""
        self._pool, self._first = torch.cuda.graph_pool_handle(), None
        with _one_capture:
            self._drain()

    def _capture(
        self,
        code: Callable[..., Any],
        args: Sequence[Any],
        copied: Sequence[int],
        starting: contextlib.AbstractContextManager[Any],
    ) -> Captured:
        graph, given = torch.cuda.CUDAGraph(), list(args)
        with starting, torch.inference_mode(False):  # the generator gets tensors that later captures write
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            for position in copied:
                given[position] = in_new_memory(args[position])
            outputs = code(*given)
        finally:
            self._end(graph)
        return graph.replay, [borrowed(given[position]) for position in copied], list(map(borrowed, outputs))

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        """After an illegal call in a capture, torch 2.11 leaves its allocators and its generator in that capture."""
        try:
            graph.capture_end()
        except RuntimeError:
            pool, self._pool, self._first = self._pool, torch.cuda.graph_pool_handle(), None
            with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
                torch._C._cuda_endAllocateToPool(self._index, pool)  # which raises if torch has tidied up
                _abandoned.append(graph)  # the allocator of pinned memory still points to it
                torch._C._cuda_releasePool(self._index, pool)
                (empty := torch.cuda.CUDAGraph()).capture_begin(capture_error_mode="thread_local")
                empty.capture_end()
            raise
        self._first = self._first or graph

    def _mark_default_stream(self) -> None:
        if self._last == _DEFAULT_STREAM:
            self._done.record(self._stream)

    def _drain(self) -> None:
        self._mark_default_stream()
        self._done.synchronize()
        torch.cuda.empty_cache()


@functools.cache
def _capture_stream(index: int) -> torch.cuda.Stream:
    """torch deals 32 streams of each priority in turn, and a thread that shared this one would be captured too."""
    return torch.cuda.Stream(index, priority=-1)


@contextlib.contextmanager
def _apart() -> Iterator[None]:
    """cuBLAS's workspace must come from the pool and not outlive the capture. Collecting a graph would spoil that."""
    collects = gc.isenabled()
    gc.disable()
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()
        if collects:
            gc.enable()


@contextlib.contextmanager
def _spare_generator(index: int) -> Iterator[None]:
    """Before torch 2.13, a capture takes over the generator that it starts with, and other threads cannot sample."""
    if torch.__version__ >= "2.13":
        yield
        return
    generator, spare = torch.cuda.default_generators[index], torch.Generator(torch.device("cuda", index))
    spare.seed()
    state = generator.graphsafe_get_state()
    generator.graphsafe_set_state(spare)
    try:
        yield
    finally:
        generator.graphsafe_set_state(state)
