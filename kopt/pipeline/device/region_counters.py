"""A region's counters: Nsight Compute's where it works, and otherwise what the compiler reports."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import msgspec
import triton
from msgspec import structs

from kopt.gates.errors import explain_error
from kopt.gates.static import compiled_kernels
from kopt.graph.replacement import LoadedReplacement
from kopt.pipeline.device.schema import Pinned, RegionInputs
from kopt.profile import ncu
from kopt.profile.schema import Counters, KernelCounters
from kopt.workers.job import retire, stage, waiting

# The target limits its own work. This also covers its waits for the device, and a hang of ncu itself.
_NCU_SECONDS = 3600.0
_CUOBJDUMP_SECONDS = 60.0

_refusal = ""  # A lasting one is remembered, as finding it again would take many seconds a candidate.


def count_region(region: RegionInputs, source: str | None, pinned: Pinned | None, use_ncu: bool) -> Counters:
    """Never raises for a profiler's failure. The caller must not hold the device's lock, which the target takes."""
    stage("counting")
    compiled, trouble = _from_compiler(region, source, pinned)
    try:
        if not use_ncu:
            raise ncu.NcuFailed("Nsight Compute is turned off.")
        kernels = _from_ncu(region, source, pinned)
    except ncu.NcuFailed as error:
        return Counters("compiler", compiled, f"{error} {trouble}".strip())
    # ncu does not give the bytes spilled. Equal registers tell apart two specialisations of one kernel.
    spills = {(kernel.name, kernel.registers): kernel.spilled_bytes for kernel in compiled}
    kernels = tuple(structs.replace(k, spilled_bytes=spills.get((k.name, k.registers))) for k in kernels)
    note = f"At most the first {ncu.MAX_LAUNCHES} launches are profiled." if len(kernels) >= ncu.MAX_LAUNCHES else ""
    return Counters("ncu", kernels, note)


def _from_ncu(region: RegionInputs, source: str | None, pinned: Pinned | None) -> tuple[KernelCounters, ...]:
    global _refusal
    if not _on_gpu(region):
        raise ncu.NcuFailed("Nsight Compute needs a GPU, and this build targets the CPU.")
    if not (path := ncu.find_ncu()):
        raise ncu.NcuFailed("Nsight Compute (ncu) was not found on PATH or under CUDA_HOME.")
    if _refusal:
        raise ncu.NcuFailed(_refusal)
    folders = (os.environ.get("PYTHONPATH"), str(Path(__file__).parents[3]))
    # The caches are warm, and ncu would attach to every process of Inductor's compile pool.
    env = {"PYTHONPATH": os.pathsep.join(filter(None, folders)), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    try:
        with tempfile.TemporaryDirectory(prefix="kopt-ncu-", ignore_cleanup_errors=True) as folder, waiting():
            request = Path(folder, "region.msgpack")
            request.write_bytes(msgspec.msgpack.encode((region, source, pinned)))
            target = [sys.executable, "-P", "-m", "kopt.pipeline.device.ncu_target", str(request)]
            return ncu.profile(path, target, Path(folder), _NCU_SECONDS, env)
    except OSError as error:
        raise ncu.NcuFailed(f"Nsight Compute has no folder for its report: {error.strerror}.") from None
    except ncu.NcuTimedOut:
        retire()  # The target is in this worker's process group, and goes with it.
        raise
    except ncu.NcuFailed as error:
        _refusal = str(error) if error.lasting else ""
        raise


def _on_gpu(region: RegionInputs) -> bool:
    return region.target.environment.device == "cuda"


def _from_compiler(
    region: RegionInputs, source: str | None, pinned: Pinned | None
) -> tuple[tuple[KernelCounters, ...], str]:
    """The candidate's Triton launches, or why there are none. Nothing runs on the device."""
    if source is None:
        return (), ""
    try:
        replacement = LoadedReplacement(source, *(pinned or ()))
        kernels = compiled_kernels(replacement, region.graph, region.target.environment)
        return tuple(map(resources, kernels[: ncu.MAX_LAUNCHES])), ""
    except Exception as error:  # noqa: BLE001 - a candidate that passed on real tensors may still fail on meta ones
        return (), f"The compiler gave no figures: {explain_error(error)[:200]}"


def resources(kernel: Any) -> KernelCounters:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True, timeout=_CUOBJDUMP_SECONDS).stdout
    own = text.partition(f"Function {kernel.name}:")[2].strip().partition("\n")[0]
    usage = {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", own)}
    return KernelCounters(
        ncu.short_name(kernel.name),
        registers=usage["REG"],
        spilled_bytes=usage["STACK"] + usage["LOCAL"],
        shared_bytes=kernel.metadata.shared,
        block=f"({32 * kernel.metadata.num_warps}, 1, 1)",
    )
