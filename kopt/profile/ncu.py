"""Running Nsight Compute on a program, and reducing its report to a few figures a launch. Imports no torch."""

import csv
import math
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from kopt.errors import ResourceError
from kopt.profile.schema import Advice, KernelCounters

MAX_LAUNCHES = 12
TARGET_ERROR = "kopt target: "  # The profiled program starts a line with this to say why it failed.

_RULES = 3
_TEXT_LIMIT = 300
_NAME_LIMIT = 96
_IMPORT_SECONDS = 120.0
_SCOPES: tuple[Literal["global", "local", ""], ...] = ("global", "local", "")
_COLUMNS = ("ID", "Kernel Name", "Metric Name", "Metric Value")
# It often has the highest estimate, and a replacement cannot allocate compressible memory.
_UNUSABLE_RULES = ("MemoryL2Compression",)
_BOILERPLATE = re.compile(r"https?://|\b(sections?|table|hover over|is defined as|in a wave depends)\b")
_FOLDERS = re.compile(r"(?<![\w.)\]])/(?:[^\s/'\"]+/)*")

Row = Mapping[str, str]


class NcuFailed(ResourceError):
    """No counters were read. The message holds no path. `lasting` means that another try here would fail alike."""

    def __init__(self, message: str, lasting: bool = False) -> None:
        super().__init__(message)
        self.lasting = lasting


class NcuTimedOut(NcuFailed):
    """ncu was killed, and what it started may still be running."""


def find_ncu() -> str | None:
    folders = (os.environ.get("PATH", ""), os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin"))
    return shutil.which("ncu", path=os.pathsep.join(folders))


def profile(
    ncu: str, command: Sequence[str], folder: Path, seconds: float, env: Mapping[str, str] = {}
) -> tuple[KernelCounters, ...]:
    """The first launches that `command` makes between cudaProfilerStart and cudaProfilerStop."""
    scope = ["--set", "full", "--clock-control", "none", "--profile-from-start", "off"]
    limit = ["--launch-count", str(MAX_LAUNCHES)]
    output = _run([ncu, *scope, *limit, "-f", "-o", str(folder / "report"), *command], seconds, env)
    # ncu adds the suffix: .ncu-rep, or .ncu-repz where it compresses the report, as 2026.3 does.
    if (report := min(folder.glob("report.ncu-rep*"), default=None)) is None:
        raise _failure(output)
    layout = ["--csv", "--page", "details", "--print-units", "base", "--print-metric-name", "name"]
    return parse(_run([ncu, "--import", str(report), *layout], _IMPORT_SECONDS, env))


def parse(text: str) -> tuple[KernelCounters, ...]:
    """The launches of a details page in CSV, with metrics by their raw names and in base units."""
    table = [line for line in text.splitlines() if line.startswith('"')]  # ncu's own messages come between
    launches: dict[str, list[Row]] = {}
    try:
        reader = csv.DictReader(table, restval="")  # A metric's row stops short of the rules' columns.
        if not set(_COLUMNS).issubset(reader.fieldnames or ()):
            raise NcuFailed(f"Nsight Compute printed no table of metrics: {_gist(text)}.")
        for row in reader:
            launches.setdefault(row["ID"], []).append(row)
    except csv.Error as error:
        raise NcuFailed(f"Nsight Compute's table cannot be read: {error}.") from None
    kernels = tuple(kernel for kernel in map(_kernel, launches.values()) if kernel.duration_us is not None)
    if not kernels:
        raise NcuFailed("Nsight Compute's report holds no timed launch.")
    return kernels


def short_name(name: str) -> str:
    """A demangled name without its return type, namespaces, template arguments and parameters."""
    bare, found = name, 1
    while found:
        bare, found = re.subn(r"<[^<>]*>|\([^()]*\)", "", bare)
    bare = re.split(r"[<(]", bare)[0].removeprefix("void ").rpartition("::")[2].strip() or name
    # Wrappers such as cutlass::Kernel2<...> and elementwise_kernel<...> say what they do only in their arguments.
    inner = re.search(r"\b(cutlass_\w+|\w*Functor\w*|\w+_kernel_cuda)\b", name.partition("<")[2])
    return _cut(f"{bare}<{inner[1]}>" if inner else bare, _NAME_LIMIT)


def _kernel(rows: Sequence[Row]) -> KernelCounters:
    metrics = {row["Metric Name"]: value for row in rows if (value := _number(row["Metric Value"])) is not None}
    nanoseconds, registers = metrics.get("gpu__time_duration.sum"), metrics.get("launch__registers_per_thread")
    shared = [
        metrics[key] for part in ("static", "dynamic") if (key := f"launch__shared_mem_per_block_{part}") in metrics
    ]
    return KernelCounters(
        short_name(rows[0]["Kernel Name"]),
        duration_us=None if nanoseconds is None else nanoseconds / 1000,
        compute_sol=metrics.get("sm__throughput.avg.pct_of_peak_sustained_elapsed"),
        memory_sol=metrics.get("gpu__compute_memory_throughput.avg.pct_of_peak_sustained_elapsed"),
        occupancy=metrics.get("sm__warps_active.avg.pct_of_peak_sustained_active"),
        registers=None if registers is None else int(registers),
        shared_bytes=int(sum(shared)) if shared else None,
        grid=rows[0].get("Grid Size", ""),
        block=rows[0].get("Block Size", ""),
        advice=_top_advice(rows),
    )


def _top_advice(rows: Sequence[Row]) -> tuple[Advice, ...]:
    found = []
    for row in rows:
        name, text = row.get("Rule Name", ""), _brief(row.get("Rule Description", ""))
        if name and text and name not in _UNUSABLE_RULES and row.get("Rule Type") != "INF":
            scope = next((scope for scope in _SCOPES if scope == row.get("Estimated Speedup Type")), _SCOPES[-1])
            found.append(Advice(name, text, _number(row.get("Estimated Speedup", "")), scope))
    found.sort(key=lambda advice: (_SCOPES.index(advice.scope), -(advice.speedup or 0.0)))
    return tuple(found[:_RULES])


def _brief(text: str) -> str:
    """The first sentences that fit, without definitions and pointers to other parts of the report."""
    kept = ""
    for sentence in re.split(r"(?<=[.:])\s+(?=[A-Z])", text.strip()):
        if _BOILERPLATE.search(sentence):
            continue
        if kept and len(kept) + 1 + len(sentence) > _TEXT_LIMIT:
            break
        kept = f"{kept} {sentence}".strip()
    return _cut(re.sub(r":$", ".", kept), _TEXT_LIMIT)


def _number(text: str) -> float | None:
    try:
        value = float(text)
    except ValueError:  # blank, n/a, or a setting's name
        return None
    return value if math.isfinite(value) else None


def _run(command: Sequence[str], seconds: float, env: Mapping[str, str]) -> str:
    # In other locales, 89856 prints as 89,856 or 89.856.
    environment = {**os.environ, **env, "LC_ALL": "C"}
    try:
        # A file, because a pipe stays open for as long as any process that ncu started.
        with tempfile.TemporaryFile() as log:
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, timeout=seconds, env=environment
            )
            log.seek(0)
            output = log.read().decode(errors="replace")
    except subprocess.TimeoutExpired:
        raise NcuTimedOut(f"Nsight Compute did not finish in {seconds:g} s.") from None
    except OSError as error:
        raise NcuFailed(f"Nsight Compute did not start: {error.strerror}.") from None
    if done.returncode:
        raise _failure(output)
    return output


def _failure(output: str) -> NcuFailed:
    if "ERR_NVGPUCTRPERM" in output:
        return NcuFailed("The GPU's counters are not permitted (ERR_NVGPUCTRPERM). See `kopt doctor`.", lasting=True)
    return NcuFailed(f"Nsight Compute failed: {_gist(output)}.", lasting="Failed to initialize the profiler" in output)


def _gist(output: str) -> str:
    """The line that best names the cause."""
    lines = output.strip().splitlines() or ["no output"]
    marked = (line for mark in (TARGET_ERROR, "==ERROR==", "==WARNING==") for line in lines if line.startswith(mark))
    line = re.sub(r"^==\w+==\s*", "", next(marked, lines[-1]).removeprefix(TARGET_ERROR))
    return _cut(_FOLDERS.sub("", line), _TEXT_LIMIT).rstrip(".")


def _cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 3]}..."
