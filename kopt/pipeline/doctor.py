"""Whether this machine can build, found by trying each tool. torch is imported late: its failure is a finding too."""

import importlib
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct

from kopt.config import configure, configured_device, origins
from kopt.errors import KoptError
from kopt.options import Options
from kopt.version import VERSION
from kopt.workers.caller import drive

SUPPORTED = {"torch": ((2, 11), (2, 16)), "triton": ((3, 6), (3, 9))}

_TIMEOUT_S = 120
_METRIC = "sm__cycles_elapsed.max"
_ONE_LAUNCH = "import torch; torch.ones(1024, device='cuda'); torch.cuda.synchronize()"
_WITHOUT_NCU = "Builds work without it."


class Finding(Struct, frozen=True):
    """A `problem` stops a build; a `warning` does not."""

    name: str
    status: Literal["ok", "warning", "problem"]
    detail: str


class Diagnosis(Struct, frozen=True):
    """`usable` means that no finding is a problem."""

    usable: bool
    findings: tuple[Finding, ...]


def diagnose(given: Mapping[str, Any] = {}) -> Diagnosis:
    findings = [Finding("kopt", "ok", f"{VERSION} on Python {platform.python_version()}"), *map(_package, SUPPORTED)]
    gpus, lock = _gpus() if sys.modules.get("torch") else ([], None)
    findings += [*gpus, compiler(), nsight_compute(lock), *configuration(given)]
    return Diagnosis(all(finding.status != "problem" for finding in findings), tuple(findings))


def version_finding(name: str, version: str) -> Finding:
    low, high = SUPPORTED[name]
    found = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if low <= found <= high:
        return Finding(name, "ok", f"{version}, supported")
    wanted = f"{low[0]}.{low[1]} to {high[0]}.{high[1]}"
    return Finding(name, "problem", f"{version} is not supported. Install {name} {wanted}.")


def compiler() -> Finding:
    """Inductor's CPU kernels and Triton's launchers are both compiled against Python's headers."""
    name, command = "C++ compiler", os.environ.get("CXX") or "g++"
    if not (path := shutil.which(command)):
        return Finding(name, "problem", f"{command} was not found. Install g++, or name a compiler in CXX.")
    headers = [
        f"-I{sysconfig.get_path('include', scheme)}" for scheme in (sysconfig.get_default_scheme(), "posix_prefix")
    ]
    worked, output = _run([path, "-std=c++17", "-fsyntax-only", *headers, "-x", "c++", "-"], "#include <Python.h>\n")
    if not worked:
        remedy = "Install a C++17 compiler and Python's headers (python3-dev)."
        return Finding(name, "problem", f"{path} cannot compile Python.h: {_gist(output)}. {remedy}")
    return Finding(name, "ok", _run([path, "--version"])[1].partition("\n")[0])


def nsight_compute(gpu_lock: str | None) -> Finding:
    """With a GPU, whose lock is named, it reads one counter of one launch: only that shows whether it is permitted."""
    folders = (os.environ.get("PATH", ""), os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin"))
    if not (path := shutil.which("ncu", path=os.pathsep.join(folders))):
        return Finding("ncu", "warning", f"Nsight Compute was not found. {_WITHOUT_NCU}")
    if gpu_lock is None:
        return Finding("ncu", "warning", f"{path} was found, but there is no GPU to try its counters on.")
    from kopt.workers.lock import device_lock

    flags = ["--metrics", _METRIC, "--clock-control", "none", "--launch-count", "1", "--csv"]
    with device_lock(gpu_lock).held():
        worked, output = _run([path, *flags, sys.executable, "-c", _ONE_LAUNCH])
    if "ERR_NVGPUCTRPERM" in output:
        remedy = "Allow them with the driver option NVreg_RestrictProfilingToAdminUsers=0."
        return Finding("ncu", "warning", f"The counters are not permitted (ERR_NVGPUCTRPERM). {remedy} {_WITHOUT_NCU}")
    if not worked or f'"{_METRIC}"' not in output:
        return Finding("ncu", "warning", f"{path} read no counter: {_gist(output)}. {_WITHOUT_NCU}")
    return Finding("ncu", "ok", f"{path}, counters permitted")


def configuration(given: Mapping[str, Any] = {}) -> list[Finding]:
    """What a build would take from the variables and the file, and whether the endpoint that they name answers."""
    try:
        detail = "; ".join(f"{', '.join(keys)} from {source}" for source, keys in origins().items())
        options = configure(given)
        configured_device()
    except KoptError as error:
        return [Finding("configuration", "problem", str(error))]
    found = Finding("configuration", "ok", detail or "None, so the defaults apply.")
    return [found, endpoint(options)] if options.llm_url else [found]


def endpoint(options: Options) -> Finding:
    """Asks for one call of a tool that the agents use."""
    try:
        from kopt.agents.endpoint.check import check_endpoint
        from kopt.agents.endpoint.client import Endpoint
        from kopt.agents.roles.planner import PROFILE, SUBMIT

        request = f"Call the tool `{PROFILE.name}` with the aspect `kernels`."
        reply = drive(lambda _: check_endpoint(options, request, [PROFILE, SUBMIT]))
    except (KoptError, ImportError) as error:
        return Finding("endpoint", "problem", str(error))
    shown, model = Endpoint(str(options.llm_url)).shown, options.llm_model
    if reply is None:
        return Finding("endpoint", "warning", f"{shown} is over its rate limit, so {model} was not tried. Try later.")
    if not any(call.name == PROFILE.name and call.arguments for call in reply.calls):
        remedy = "The agents will ask for JSON instead, but a model that calls tools does better."
        return Finding("endpoint", "warning", f"{shown} serves {model}, which did not call a tool when asked. {remedy}")
    return Finding("endpoint", "ok", f"{shown} serves {model}, which called a tool when asked")


def _package(name: str) -> Finding:
    try:
        module = importlib.import_module(name)
    except (ImportError, OSError) as error:
        return Finding(name, "problem", f"It cannot be imported: {error}. Install it again.")
    return version_finding(name, str(module.__version__))


def _gpus() -> tuple[list[Finding], str | None]:
    """The findings, and the name of the first GPU's lock."""
    import torch

    if not torch.cuda.is_available():
        cause = f"torch (CUDA {torch.version.cuda}) sees none" if torch.version.cuda else "This torch is for CPUs only"
        return [Finding("GPU", "warning", f"{cause}, so builds will target the CPU.")], None
    try:
        gpus = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    except RuntimeError as error:
        return [Finding("GPU", "problem", f"CUDA does not start: {_gist(str(error))}. Check the driver.")], None
    return [_gpu(index, gpu) for index, gpu in enumerate(gpus)], str(gpus[0].uuid)


def _gpu(index: int, gpu: Any) -> Finding:
    import torch

    from kopt.graph.environment import architecture_of
    from kopt.workers.exclusive import REMEDY, is_exclusive

    name, text = f"GPU {index}", f"{gpu.name}, {architecture_of(gpu)}, {gpu.total_memory / 2**30:.0f} GiB"
    if torch.version.hip:
        return Finding(name, "warning", f"{text}, ROCm {torch.version.hip}. kopt is tested on NVIDIA's GPUs only.")
    text += f", CUDA {torch.version.cuda}"
    if is_exclusive(index):
        return Finding(name, "warning", f"{text}, in exclusive-process mode. A build needs several processes. {REMEDY}")
    return Finding(name, "ok", text)


def _run(command: list[str], given: str = "") -> tuple[bool, str]:
    try:
        done = subprocess.run(
            command,
            input=given.encode(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=_TIMEOUT_S,
            env=os.environ | {"LC_ALL": "C"},
        )
    except subprocess.TimeoutExpired:
        return False, f"no answer in {_TIMEOUT_S} s"
    except OSError as error:
        return False, str(error)
    return done.returncode == 0, done.stdout.decode(errors="replace")


def _gist(output: str) -> str:
    lines = output.strip().splitlines() or ["no output"]
    return next((line for line in lines if "error" in line.lower()), lines[-1])[:200].rstrip(".")
