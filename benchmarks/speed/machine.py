"""The machine that a run is on: what a row records of it, and how it is made ready."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.speed.rows import Machine

_USABLE = 0.92  # of the device's memory


def cache_bytecode(folder: Path) -> None:
    """Some images hold no bytecode and write none, so that each of hundreds of processes would compile torch anew."""
    torch = importlib.util.find_spec("torch")
    if torch and torch.cached and not Path(torch.cached).exists():
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = sys.pycache_prefix = str(folder)
        sys.dont_write_bytecode = False


def describe(device: str, commit: str | None) -> tuple[Machine, float]:
    """The machine, and the bytes of its device that cases may use."""
    import torch
    import triton

    if device == "cpu":
        card, memory = "CPU", os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    elif torch.cuda.is_available():
        card, memory = torch.cuda.get_device_name(), torch.cuda.get_device_properties().total_memory
    else:
        raise SystemExit("torch finds no GPU. Run `kopt doctor` to see why, or give --device cpu.")
    cores = len(os.sched_getaffinity(0))
    return Machine(card, cores, str(torch.__version__), triton.__version__, commit or _commit()), _USABLE * memory


def _commit() -> str | None:
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.check_output(command, cwd=Path(__file__).parent, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return None
