"""The program that Nsight Compute starts. It runs a region once with the profiler on.

python -m kopt.pipeline.device.ncu_target FILE

The file holds the arguments of `run_once`, in msgpack.
"""

import contextlib
import signal
import sys
import threading
from pathlib import Path

import msgspec
import torch

from kopt.gates.errors import explain_error
from kopt.graph.replacement import LoadedReplacement
from kopt.pipeline.device.device_region import DeviceRegion, device_of
from kopt.pipeline.device.schema import Pinned, RegionInputs
from kopt.profile.ncu import TARGET_ERROR
from kopt.workers.device import using
from kopt.workers.job import report_to

_WORK_SECONDS = 600.0


class Alarm:
    """Ends this process after `seconds`, not counting waits for the device, so that a hang cannot keep the lock.

    The signal has no handler, so it works while the driver is stuck too.
    """

    def __init__(self, seconds: float) -> None:
        self._left, self._waiters = seconds, 0
        self._lock = threading.Lock()
        signal.setitimer(signal.ITIMER_REAL, seconds)

    def waiting(self, change: int) -> None:
        with self._lock:
            if not self._waiters:
                self._left = signal.setitimer(signal.ITIMER_REAL, 0)[0]
            self._waiters += change
            if not self._waiters:
                signal.setitimer(signal.ITIMER_REAL, self._left)

    def stage(self, name: str) -> None:
        """No pool is listening."""

    def retire(self) -> None:
        """This process serves one job anyway."""


def run_once(inputs: RegionInputs, source: str | None, pinned: Pinned | None) -> None:
    device = device_of(inputs)
    replacement = None if source is None else LoadedReplacement(source, *(pinned or ()))
    with using(device):
        region = DeviceRegion(inputs, device)
        compiled = region.compile(replacement)
        compiled(*region.restored())  # Autotuning and `prepare` are over by now, so a call launches only the region.
        given = region.restored()
        with contextlib.ExitStack() as stack:
            if device.type == "cuda":
                torch.cuda.synchronize(device)
                torch.cuda.profiler.start()
                stack.callback(torch.cuda.profiler.stop)
                stack.callback(torch.cuda.synchronize, device)
            compiled(*given)


def main(path: str) -> None:
    report_to(Alarm(_WORK_SECONDS))
    try:
        run_once(*msgspec.msgpack.decode(Path(path).read_bytes(), type=tuple[RegionInputs, str | None, Pinned | None]))
    except Exception as error:  # noqa: BLE001 - whatever it is, the worker quotes it and falls back
        sys.exit(f"\n{TARGET_ERROR}{' '.join(explain_error(error).split())}")


if __name__ == "__main__":
    main(*sys.argv[1:])
