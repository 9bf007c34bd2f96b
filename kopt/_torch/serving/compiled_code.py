"""Loading Inductor's output from another process: its code, and the binaries that the code looks for on disk."""

import contextlib
import functools
import hashlib
import os
import pickle
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._inductor.config
from msgspec import Struct

from kopt._torch.serving.call_overhead import without_idle_wrapper

GROUP = "__grp__"
FOLDER = b"<folder>"


class Binaries(Struct, frozen=True):
    """Files by their place in Triton's cache and in Inductor's, and C++ libraries (name, file) by their source."""

    triton: dict[str, bytes] = {}
    tuning: dict[str, bytes] = {}
    libraries: dict[str, tuple[str, bytes]] = {}


def restore(code: bytes, config: Mapping[str, Any], binaries: Binaries) -> Callable[..., Any]:
    """The function that was saved. `code` is a pickle, so it must come from a trusted file."""
    from torch._functorch._aot_autograd.aot_autograd_result import deserialize_bundled_cache_entry
    from torch._inductor import codecache

    def library(kind: Any, source: str, build: Callable[[], Any]) -> Any:
        if source not in binaries.libraries:
            return build()
        # Inductor's own look-up first runs the compiler to probe the processor and to prepare its headers.
        name, content = binaries.libraries[source]
        path = inductor_folder() / "kopt" / f"{hashlib.sha256(content).hexdigest()}.so"
        _write(path, content)
        return lambda: kind._load_library(str(path), name)

    entry, constants, settings = pickle.loads(code)
    # With nothing to compile, a pool of compilers would only take time to start.
    settings |= dict(config) | {"compile_threads": 1}
    with torch._inductor.config.patch(settings), around_libraries(codecache, library), without_idle_wrapper():
        compiled = deserialize_bundled_cache_entry(entry)
    return (lambda *args: compiled(*constants, *args)) if constants else compiled


def install(binaries: Binaries, device: torch.device) -> None:
    """Adds to this machine's caches the files that they lack."""
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir
    from triton.runtime.cache import triton_key

    for name, content in binaries.tuning.items():
        _write(inductor_folder() / name, content)
    if not binaries.triton:
        return
    settle_assembler()
    # Inductor does the same at its first kernel, which is too late for the kernels in `prepare`.
    root = Path(os.environ.setdefault("TRITON_CACHE_DIR", triton_cache_dir(device.index or 0)))
    # A group lists the other files of its folder, so it comes last.
    for name in sorted(binaries.triton, key=lambda name: GROUP in name):
        path, content = root / name, binaries.triton[name]
        _write(path, content.replace(FOLDER, os.fsencode(path.parent)) if GROUP in name else content)
    # Every look-up needs this digest of Triton's library. It frees the GIL, so it can run while Dynamo traces.
    threading.Thread(target=triton_key, name="kopt-triton-key").start()


def around_libraries(codecache: Any, library: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """Inside the block, Inductor gets each C++ library's loader from `library(class, source's digest, its own way)`."""
    load = vars(codecache.CppCodeCache)["load_async"].__func__

    def load_async(kind: Any, main_code: str, *args: Any, **kwargs: Any) -> Any:
        source = hashlib.sha256(repr((main_code, kwargs.get("optimized_code"))).encode()).hexdigest()
        return library(kind, source, lambda: load(kind, main_code, *args, **kwargs))

    return mock.patch.object(codecache.CppCodeCache, "load_async", classmethod(load_async))


def inductor_folder() -> Path:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir())


def _write(path: Path, content: bytes) -> None:
    from torch._inductor.codecache import write_atomic

    if not path.exists():
        write_atomic(str(path), content, make_dirs=True)


@functools.cache
def settle_assembler() -> None:
    """Torch 2.11 switches to its own ptxas at its first kernel. Triton keys its cache by the one that it met first, so
    without this, two processes can look for the same binary under different keys."""
    from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path
    from triton.backends.nvidia.compiler import get_ptxas_version

    _set_triton_ptxas_path()
    get_ptxas_version.cache_clear()
