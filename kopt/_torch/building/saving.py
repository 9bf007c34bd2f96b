"""Saving Inductor's output for another process: its code, and the binaries that the code looks for on disk."""

import contextlib
import os
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._functorch.config
import torch._inductor.config
import triton

from kopt._torch.serving.compiled_code import FOLDER, GROUP, Binaries, around_libraries, inductor_folder
from kopt._torch.serving.graph_identity import NotPortable

# They quote environment variables and the model's source, and only logs read them.
_FOR_LOGS = (
    "runnable_graph_str",
    "inductor_post_grad_graph_str",
    "inductor_provenance_mapping_str",
    "inductor_provenance_stack_traces_str",
)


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
        tunings.update([inductor_folder() / cache.local_cache[1]] if cache.local_cache else ())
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
        around_libraries(codecache, library),
    ):
        yield found
    if folders and device.type == "cuda":  # Triton builds its driver with a C compiler, once in a process
        with contextlib.suppress(AttributeError):  # a server then builds it too
            folders.add(Path(triton.runtime.driver.active.utils.load_binary.__self__.__file__).parent)
    for path in sorted(path for folder in folders for path in folder.iterdir() if path.is_file()):
        content = path.read_bytes()
        content = content.replace(os.fsencode(path.parent), FOLDER) if path.name.startswith(GROUP) else content
        found.triton[f"{path.parent.name}/{path.name}"] = content
    found.tuning.update({f"{x.parent.name}/{x.name}": x.read_bytes() for x in sorted(tunings) if x.is_file()})
