"""Carrying Inductor's output to another process: its code, and the binaries that the code looks for on disk."""

import contextlib
import hashlib
import os
import pickle
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._functorch.config
import torch._inductor.config
import triton
from msgspec import Struct

from kopt._torch.building.compiler_hooks import settle_assembler
from kopt._torch.serving.call_overhead import without_idle_wrapper
from kopt._torch.serving.graph_identity import NotPortable

_GROUP = "__grp__"
_FOLDER = b"<folder>"
# They quote environment variables and the model's source, and only logs read them.
_FOR_LOGS = (
    "runnable_graph_str",
    "inductor_post_grad_graph_str",
    "inductor_provenance_mapping_str",
    "inductor_provenance_stack_traces_str",
)


class Binaries(Struct, frozen=True):
    """Files by their place in Triton's cache and in Inductor's, and C++ libraries (name, file) by their source."""

    triton: dict[str, bytes] = {}
    tuning: dict[str, bytes] = {}
    libraries: dict[str, tuple[str, bytes]] = {}


def saving() -> contextlib.AbstractContextManager[Any]:
    """What Inductor compiles inside the block can be given to `save`."""
    return torch._functorch.config.patch(
        bundled_autograd_cache=True, enable_autograd_cache=True, bypass_autograd_cache_key=True
    )


def save(compiled: Any) -> bytes:
    """A pickle in the form that torch's ahead-of-time compile uses for a backend's result."""
    try:
        entry = pickle.loads(pickle.dumps(compiled.serialize()))
        graph = entry.compiled_fw.result
    except (AttributeError, TypeError, pickle.PicklingError) as error:
        raise NotPortable(f"torch cannot save its code ({error})") from None
    if entry.compiled_bw is not None:
        raise NotPortable("it turns gradients on")
    entry.aot_forward_graph_str = None
    # Kernels that torch pickles look for their tuning at the build's own path, and so would be tuned again. Loaded from
    # their text, they find it and their binaries in this machine's caches.
    vars(graph).update(dict.fromkeys(_FOR_LOGS, ""), cache_linemap=[], _triton_bundle=None)
    graph._fx_graph_cache_debug_lines = []
    constants = [x for _, x in (*compiled.named_parameters(), *compiled.named_buffers(remove_duplicate=False))]
    return pickle.dumps((entry, constants, getattr(compiled, "_kopt_settings", {})))


def restore(code: bytes, config: Mapping[str, Any], binaries: Binaries) -> Callable[..., Any]:
    """The function that `save` was given. `code` is a pickle, so it must come from a trusted file."""
    from torch._functorch._aot_autograd.aot_autograd_result import deserialize_bundled_cache_entry
    from torch._inductor import codecache

    def library(kind: Any, source: str, build: Callable[[], Any]) -> Any:
        if source not in binaries.libraries:
            return build()
        # Inductor's own look-up first runs the compiler to probe the processor and to prepare its headers.
        name, content = binaries.libraries[source]
        path = _inductor_folder() / "kopt" / f"{hashlib.sha256(content).hexdigest()}.so"
        _write(path, content)
        return lambda: kind._load_library(str(path), name)

    entry, constants, settings = pickle.loads(code)
    # With nothing to compile, a pool of compilers would only take time to start.
    settings |= dict(config) | {"compile_threads": 1}
    with torch._inductor.config.patch(settings), _around_libraries(codecache, library), without_idle_wrapper():
        compiled = deserialize_bundled_cache_entry(entry)
    return (lambda *args: compiled(*constants, *args)) if constants else compiled


@contextlib.contextmanager
def collecting(device: torch.device) -> Iterator[Binaries]:
    """Once the block ends, the result holds the files that the kernels loaded inside it have needed."""
    from torch._inductor import async_compile, codecache
    from torch._inductor.runtime.autotune_cache import AutotuneCache
    from triton.runtime.cache import FileCacheManager

    found = Binaries({}, {}, {})
    folders: set[Path] = set()
    tunings: set[Path] = set()
    open_folder, read_tuning = FileCacheManager.__init__, AutotuneCache._read

    def opened(manager: Any, *args: Any, **kwargs: Any) -> None:
        open_folder(manager, *args, **kwargs)
        folders.add(Path(manager.cache_dir))

    def read(cache: Any) -> Any:
        tunings.update([_inductor_folder() / cache.local_cache[1]] if cache.local_cache else ())
        return read_tuning(cache)

    def library(kind: Any, source: str, build: Callable[[], Any]) -> Any:
        loaded = build()()
        found.libraries[source] = loaded.key, Path(loaded.__file__).read_bytes()
        return lambda: loaded

    # Kernels that this process still holds would not look on disk.
    codecache.PyCodeCache.cache_clear()
    async_compile.CompiledTritonKernels.cache_clear()
    with (
        mock.patch.object(FileCacheManager, "__init__", opened),
        mock.patch.object(AutotuneCache, "_read", read),
        _around_libraries(codecache, library),
    ):
        yield found
    if folders and device.type == "cuda":  # Triton builds its driver with a C compiler, once in a process
        with contextlib.suppress(AttributeError):  # a server then builds it too
            folders.add(Path(triton.runtime.driver.active.utils.load_binary.__self__.__file__).parent)
    for path in sorted(path for folder in folders for path in folder.iterdir() if path.is_file()):
        content = path.read_bytes()
        content = content.replace(os.fsencode(path.parent), _FOLDER) if path.name.startswith(_GROUP) else content
        found.triton[f"{path.parent.name}/{path.name}"] = content
    found.tuning.update({f"{x.parent.name}/{x.name}": x.read_bytes() for x in sorted(tunings) if x.is_file()})


def install(binaries: Binaries, device: torch.device) -> None:
    """Adds to this machine's caches the files that they lack."""
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir
    from triton.runtime.cache import triton_key

    for name, content in binaries.tuning.items():
        _write(_inductor_folder() / name, content)
    if not binaries.triton:
        return
    settle_assembler()
    # Inductor does the same at its first kernel, which is too late for the kernels in `prepare`.
    root = Path(os.environ.setdefault("TRITON_CACHE_DIR", triton_cache_dir(device.index or 0)))
    # A group lists the other files of its folder, so it comes last.
    for name in sorted(binaries.triton, key=lambda name: _GROUP in name):
        path, content = root / name, binaries.triton[name]
        _write(path, content.replace(_FOLDER, os.fsencode(path.parent)) if _GROUP in name else content)
    # Every look-up needs this digest of Triton's library. It frees the GIL, so it can run while Dynamo traces.
    threading.Thread(target=triton_key, name="kopt-triton-key").start()


def _around_libraries(codecache: Any, library: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """Inside the block, Inductor gets each C++ library's loader from `library(class, source's digest, its own way)`."""
    load = vars(codecache.CppCodeCache)["load_async"].__func__

    def load_async(kind: Any, main_code: str, *args: Any, **kwargs: Any) -> Any:
        source = hashlib.sha256(repr((main_code, kwargs.get("optimized_code"))).encode()).hexdigest()
        return library(kind, source, lambda: load(kind, main_code, *args, **kwargs))

    return mock.patch.object(codecache.CppCodeCache, "load_async", classmethod(load_async))


def _inductor_folder() -> Path:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir())


def _write(path: Path, content: bytes) -> None:
    from torch._inductor.codecache import write_atomic

    if not path.exists():
        write_atomic(str(path), content, make_dirs=True)
