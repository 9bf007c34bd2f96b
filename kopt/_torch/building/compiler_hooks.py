"""What a build adds to the compilers: the device lock, and writes that survive a kill."""

import contextlib
import contextvars
import gc
import os
import shlex
import uuid
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from kopt._torch.building.tuning import quick_tuning
from kopt._torch.serving import symbolic_shapes, tracing
from kopt._torch.serving.compiled_code import settle_assembler

_compilation = contextvars.ContextVar[contextlib.ExitStack | None]("compilation", default=None)


@contextlib.contextmanager
def around_compiler(
    compiling: Callable[[], contextlib.AbstractContextManager[Any]],
    timing: Callable[[], contextlib.AbstractContextManager[Any]],
) -> Iterator[None]:
    """Inside the block, Dynamo, Inductor and Triton compile within `compiling()`, and autotune within `timing()`."""
    from torch._dynamo import convert_frame
    from torch._inductor import compile_fx, cudagraph_trees
    from triton.runtime import build

    def within(context: Callable[[], Any], fn: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with context(), _without_collections():
                return fn(*args, **kwargs)

        return call

    settle_assembler()
    # Triton 3.9 says this of any kernel that torch analyses. It is about 3.10, which kopt does not install.
    warnings.filterwarnings("ignore", "TRITON_DEFAULT_FP_FUSION is unset")
    hooks = [(compiling, convert_frame, "_compile"), (compiling, compile_fx, "compile_fx")]
    hooks += [(compiling, build, "_build"), (compiling, tracing, "trace_ops")]
    hooks += [(compiling, symbolic_shapes, "trace_open")]
    with contextlib.ExitStack() as stack:
        for context, owner, name in hooks:
            stack.enter_context(mock.patch.object(owner, name, within(context, getattr(owner, name))))
        # It would advise the user against the many sizes at which kopt itself gates a range.
        stack.enter_context(mock.patch.object(cudagraph_trees, "maybe_warning_due_to_dynamic_shape", lambda *_: False))
        stack.enter_context(_on_cache_misses(compiling))
        stack.enter_context(quick_tuning(compiling, timing))
        stack.enter_context(whole_cache_files())
        yield


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """A compiler makes millions of objects that live until it ends, and Python would search them again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextlib.contextmanager
def whole_cache_files() -> Iterator[None]:
    """Inductor writes these in place and trusts any that exist, so a kill or a full disk would spoil its cache."""
    from torch._inductor import cpp_builder
    from torch._inductor.runtime.static_triton_launcher import StaticallyLaunchedTritonKernel as Kernel

    run, reload = cpp_builder.run_compile_cmd, Kernel.reload_cubin_from_raw

    @contextlib.contextmanager
    def renamed_to(target: str) -> Iterator[str]:
        partial = f"{target}.{uuid.uuid4().hex}.part"
        try:
            yield partial
            os.replace(partial, target)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(partial)

    def run_compiler(cmd_line: str, cwd: str) -> None:
        words = shlex.split(cmd_line)
        if "-o" not in words:
            return run(cmd_line, cwd)
        at = words.index("-o") + 1
        with renamed_to(os.path.join(cwd, words[at])) as words[at]:
            return run(shlex.join(words), cwd)

    def reload_cubin(kernel: Any, filepath: str) -> str:
        if not os.path.exists(filepath):
            kernel.cubin_path = None  # or an older torch would write nothing
            with renamed_to(filepath) as partial:
                reload(kernel, partial)
        kernel.cubin_path = filepath
        return filepath

    with (
        mock.patch.object(cpp_builder, "run_compile_cmd", run_compiler),
        mock.patch.object(Kernel, "reload_cubin_from_raw", reload_cubin),
    ):
        yield


@contextlib.contextmanager
def _on_cache_misses(compiling: Callable[[], contextlib.AbstractContextManager[Any]]) -> Iterator[None]:
    """Tuning fetches hundreds of binaries from Triton's cache, and on a shared device would queue again after each."""
    import triton
    from triton.backends.nvidia.compiler import CUDABackend

    def scoped(compile_kernel: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with contextlib.ExitStack() as stack:
                stack.callback(_compilation.reset, _compilation.set(stack))
                return compile_kernel(*args, **kwargs)

        return call

    def add_stages(*args: Any, usual: Callable[..., Any] = CUDABackend.add_stages, **kwargs: Any) -> Any:
        if stack := _compilation.get():
            stack.enter_context(compiling())
        return usual(*args, **kwargs)

    with (
        mock.patch.object(triton, "compile", scoped(triton.compile)),
        mock.patch.object(triton.compiler, "compile", scoped(triton.compiler.compile)),
        mock.patch.object(CUDABackend, "add_stages", add_stages),
    ):
        yield


@contextlib.contextmanager
def guarded_sources() -> Iterator[set[str]]:
    """Dynamo's names for the values that it guards inside the block, such as `L['request'].top_k`."""
    from torch._dynamo.guards import CheckFunctionManager

    names, usual = set[str](), CheckFunctionManager.__init__

    def collect(manager: Any, code: Any, graph: Any, *args: Any, **kwargs: Any) -> None:
        names.update(guard.name for guard in graph.guards)
        usual(manager, code, graph, *args, **kwargs)

    with mock.patch.object(CheckFunctionManager, "__init__", collect):
        yield names
