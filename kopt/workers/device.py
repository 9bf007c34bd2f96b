"""Taking turns on a device."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from triton.runtime.cache import triton_key

from kopt._torch.building.compiler_hooks import around_compiler
from kopt.errors import ResourceError
from kopt.workers.exclusive import busy_gpu
from kopt.workers.lock import DeviceLock, device_lock

_SHARERS = 16  # whose steps must fit into the free memory together
_STEPS_ALONE = 2  # which show the memory that a step needs. The first may find its results in a cache.


def lock_for(device: torch.device) -> DeviceLock:
    if device.type != "cuda":
        return device_lock("cpu")
    lock = device_lock(str(torch.cuda.get_device_properties(device).uuid))

    def hand_over() -> None:
        torch.cuda.synchronize(device)
        if torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device) > 2**30:
            torch.cuda.empty_cache()  # the next holder may need all of it

    lock.before_release = hand_over
    return lock


def is_usable(device: torch.device) -> bool:
    """After an illegal address, every later CUDA call of the process fails."""
    try:
        torch.zeros(1, device=device).item()
    except RuntimeError:
        return False
    return True


def require_usable(device: torch.device) -> None:
    """A live model's process cannot be replaced after an illegal address, and later candidates are not to blame."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise ResourceError(
            f"An earlier kernel left the GPU unusable for this process: {cause}. "
            "Run again in a new process, or use `kopt build SPEC`, which replaces its workers."
        ) from None


@functools.cache
def start(device: torch.device) -> None:
    """A context, cuBLAS and the digest of Triton's library take seconds and time nothing, so others need not wait."""
    triton_key()
    try:
        with torch.cuda.device(device):
            torch.cuda.synchronize()
            torch.cuda.current_blas_handle()
    except RuntimeError as error:
        if busy := busy_gpu(error):
            raise busy from None
        raise


@contextlib.contextmanager
def using(device: torch.device) -> Iterator[None]:
    """Holds the device's lock, without gradients. Others get the device whenever this process is only compiling."""
    lock = lock_for(device)
    current = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
    if device.type == "cuda":
        start(device)
    with current, torch.no_grad(), around_compiler(lock.released, lock.held), lock.held():
        yield


class UntimedSteps:
    """Work in like steps that times nothing. That is mostly the host's, so it shares a GPU while memory has room."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._steps, self._needed = device, 0, 0

    @contextlib.contextmanager
    def running(self) -> Iterator[Callable[[], None]]:
        """Inside `using`. Call what it gives after each step."""
        if (device := self._device).type != "cuda":  # where others' work would only take this one's cores
            yield lambda: None
            return
        lock, before = lock_for(device), torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        with contextlib.ExitStack() as stack:

            def after_step() -> None:
                self._steps += 1
                self._needed = max(self._needed, torch.cuda.max_memory_allocated(device) - before)
                if self._steps < _STEPS_ALONE or _SHARERS * self._needed > torch.cuda.mem_get_info(device)[0]:
                    stack.close()
                elif lock.is_held:
                    stack.enter_context(lock.shared())
                lock.give_way()

            yield after_step
