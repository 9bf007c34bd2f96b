"""Dynamo: compiling a model's frames apart from every other caller's."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import sys
import threading
import traceback
import types
import weakref
from collections.abc import Callable
from typing import Any, Protocol
from unittest import mock

import torch
import torch._dynamo
import torch.compiler.config
from torch import fx
from torch._dynamo import convert_frame, eval_frame
from torch._dynamo.source import GlobalStateSource, RandomValueSource
from torch._dynamo.types import ConvertFrameReturn
from torch.fx import _symbolic_trace

from kopt._torch.serving.skipped_guards import NO_SKIPPING, ONLY_TRACED_MODULES, SkippedGuards

Backend = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]
Around = Callable[[Any, Any], contextlib.AbstractContextManager[Any]]

# Static compilation needs one entry for each shape that a shared frame meets, so Dynamo's 8 would be too few.
_STATIC_COMPILE_LIMIT = 64
# From torch 2.13, Dynamo can keep one caller's graphs where no other finds them.
_ISOLATION = {"isolate_recompiles": True} if "isolate_recompiles" in inspect.signature(torch.compile).parameters else {}
_SLOW_GUARD = "use_lamba_guard_for_object_aliasing"
_serial = itertools.count()


class OpenSizes(Protocol):
    """What makes one graph serve a range of sizes."""

    def compiling(self, args: Any, kwargs: Any) -> contextlib.AbstractContextManager[Any]:
        """Around the compilation of a call's first graph."""

    def guarded(self, backend: Backend) -> Backend: ...


class FrameWatcher(Protocol):
    def guarded(self) -> None:
        """Dynamo has made the frame's guards, and still has its trace."""

    def compiled(self, code: types.CodeType) -> None:
        """This code will run in the frame's place."""


class _Running(threading.local):
    backend: "_WeakBackend | None" = None  # of the innermost call that is in progress
    call_compilation: contextlib.ExitStack | None = None  # while the outermost frame of a call is being compiled
    watcher: FrameWatcher | None = None


_running = _Running()


def compile_isolated(
    model: Callable[..., Any],
    backend: Backend,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    sizes: OpenSizes | None = None,
    recurrent: bool = False,
    guard_hooks: bool = False,
) -> Callable[..., Any]:
    """Like torch.compile, with a limit on recompilation and a history of shapes that no other caller shares.

    With `recurrent`, such layers stay in the graph.
    With `guard_hooks`, a hook that is added later has the model compiled again. That is needed for the model's own
    hooks too, since they are traced here, where torch.compile runs them before it starts.
    """

    def forward(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    _patch_dynamo()
    code = forward.__code__.replace(co_name=f"forward_{next(_serial)}")
    own = types.FunctionType(code, forward.__globals__, closure=forward.__closure__)
    around = sizes.compiling if sizes else None
    lock, kept = _LookupLock() if sizes else None, _Kept(sizes.guarded(backend) if sizes else backend)
    weak = _WeakBackend(weakref.ref(kept), code, lock, guard_hooks)
    context: Any = torch._dynamo.optimize(weak, nopython=fullgraph, dynamic=dynamic or None, **_ISOLATION)
    if hasattr(context, "callback"):  # absent under TORCHDYNAMO_DISABLE
        settings: dict[str, Any] = {"recompile_limit": sys.maxsize, "accumulated_recompile_limit": sys.maxsize}
        if dynamic is False:
            settings |= {"automatic_dynamic_shapes": False, "assume_static_by_default": True}
        if guard_hooks:
            settings["skip_nnmodule_hook_guards"] = False
        recurrent_model = weakref.ref(model) if recurrent else None
        least = _STATIC_COMPILE_LIMIT if dynamic is False else 0
        usual = context.callback._torchdynamo_orig_backend
        frames = _FrameCompiler(usual, functools.partial(weak.settings, settings), least, code, around, recurrent_model)
        context.callback._torchdynamo_orig_backend = frames
    compiled = context(own)
    compiled._kopt_kept = kept
    call = functools.partial(_call, compiled, weak)
    return functools.partial(lock.call, call) if lock else call


class _Unfit(Exception):
    """A call's first graph was chosen by guards that skipped a changed tensor. None of the model has run."""


def _call(compiled: Callable[..., Any], backend: "_WeakBackend", /, *args: Any, **kwargs: Any) -> Any:
    """Torch 2.11 refuses a call while any thread traces a graph. None of the model has run then, so it can wait."""
    while True:
        outer, _running.backend = _running.backend, backend
        try:
            return compiled(*args, **kwargs)
        except _Unfit:
            backend.may_skip_guards = False
        except RuntimeError as error:
            at_entry = len(list(traceback.walk_tb(error.__traceback__))) == 2
            if not (at_entry and "FX to symbolically trace" in str(error)):
                raise
            with convert_frame.compile_lock:
                if _symbolic_trace.is_fx_symbolic_tracing():  # so it was no compilation that traced
                    raise
        finally:
            _running.backend = outer


@functools.cache
def _patch_dynamo() -> None:
    """Two changes for the whole process. Neither touches what torch.compile does where kopt has compiled nothing."""
    count, delay = convert_frame.compute_cache_size, eval_frame._create_delayed_compile_callback

    def count_others(frame: Any, *args: Any) -> Any:
        """kopt's graphs for a function, after a graph break, would use up the limit of any torch.compile of it."""
        size = count(frame, *args)
        entries = eval_frame._debug_get_cache_entry_list(frame.f_code)
        others = sum(not _is_ours(entry.backend) for entry in entries)
        if others == len(entries):
            return size
        return dataclasses.replace(size, **{name: min(n, others) for name, n in vars(size).items()})

    def delay_others(callback: Any, stance: Any) -> Any:
        """`eager_then_compile` waits for a second call to learn which sizes vary. A bundle says so itself."""
        return callback if _is_ours(callback) else delay(callback, stance)

    convert_frame.compute_cache_size = count_others  # type: ignore[assignment]
    eval_frame._create_delayed_compile_callback = delay_others


def _is_ours(backend: Any) -> bool:
    return isinstance(eval_frame.innermost_backend(backend), _WeakBackend)


def _global_hooks() -> tuple[int, ...]:
    """Their handles' ids."""
    hooks = torch.nn.modules.module
    return (
        *hooks._global_forward_pre_hooks,
        *hooks._global_forward_hooks,
        *hooks._global_backward_pre_hooks,
        *hooks._global_backward_hooks,
    )


def _drop_backward_hook_guards(module: fx.GraphModule) -> None:
    """They are half of the guards on each module's hooks, and without gradients such a hook does nothing."""
    switches = module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    if not (torch.is_grad_enabled() or any(node.args[0] for node in switches)):
        guards = torch._guards.TracingContext.get().guards_context.dynamo_guards.inner
        for guard in [x for x in guards if x.name.endswith(("._backward_hooks", "._backward_pre_hooks"))]:
            guards.discard(guard)


def _with_traced_floats(module: fx.GraphModule, inputs: list[Any], backend: Backend) -> Callable[..., Any]:
    """Dynamo traces a draw of Python's `random` as float32 and passes it as float64, which a kernel would misread."""
    sources = enumerate(getattr(node, "_dynamo_source", None) for node in module.graph.find_nodes(op="placeholder"))
    dtypes = {i: inputs[i].dtype for i, source in sources if isinstance(source, RandomValueSource)}
    compiled = backend(module, inputs)
    if not dtypes:
        return compiled
    return lambda *args: compiled(*(x.to(dtypes[i]) if i in dtypes else x for i, x in enumerate(args)))


class _Kept:
    """What the compiled function alone keeps alive."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.graphs: list[Callable[..., Any]] = []
        self.guards: list[SkippedGuards] = []


class _WeakBackend:
    """Dynamo's caches are never collected, and would keep a dropped model's weights alive through its backend."""

    __name__ = "kopt"

    def __init__(
        self, kept: Callable[[], Any], root: types.CodeType, lock: "_LookupLock | None", guard_hooks: bool
    ) -> None:
        self._kept, self._root, self._lock, self._guard_hooks = kept, root, lock, guard_hooks
        self.may_skip_guards = True

    def settings(self, usual: dict[str, Any], code: types.CodeType) -> dict[str, Any]:
        """Only before its first graph can a call start again, if a skipped guard would have failed."""
        if not self._guard_hooks:
            return usual
        skips = self.may_skip_guards and code is self._root and torch._dynamo.config.use_recursive_dict_tags_for_guards
        return usual | (ONLY_TRACED_MODULES if skips else NO_SKIPPING)

    def __call__(self, module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        kept, lock, _running.watcher = self._kept(), self._lock, None  # Dynamo may have started again
        kept.graphs.append(compiled := _with_traced_floats(module, inputs, kept.backend))
        graph: Any = weakref.ref(compiled)
        # Past a function's recompile limit, Dynamo runs any of its graphs whose guards pass, whoever made it.
        if not _ISOLATION and torch._guards.TracingContext.get().traced_code[0] is not self._root:
            recompile_unless(lambda: _running.backend is self, "the same loaded model is running")
        if self._guard_hooks:  # Dynamo's own guards leave out the global ones
            hooks = _global_hooks()
            recompile_unless(lambda: _global_hooks() == hooks, "the same global module hooks")
            _drop_backward_hook_guards(module)
        skipped: Any = None
        if self._guard_hooks and torch._dynamo.config.use_recursive_dict_tags_for_guards:
            kept.guards.append(SkippedGuards(module))
            skipped = weakref.ref(kept.guards[-1])

        def run(*args: Any) -> Any:
            if skipped and not skipped().fit(args):
                raise _Unfit
            if lock:
                lock.release()
            return graph()(*args)

        return run


class _LookupLock:
    """One thread at a time looks for its graph. Dynamo reorders a frame's graphs on every hit, so a thread that is
    searching them meanwhile can miss its own, and compile it again."""

    def __init__(self) -> None:
        self._lock, self._holder = threading.Lock(), 0

    def call(self, compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.release()  # a model may call itself
        self._lock.acquire()
        self._holder = threading.get_ident()
        try:
            return compiled(*args, **kwargs)
        finally:
            self.release()

    def release(self) -> None:
        if self._holder == threading.get_ident():
            self._holder = 0
            self._lock.release()


class _FrameCompiler:
    """Stands in for Dynamo's, where patching its config costs nothing on a cache hit.

    It counts each function's compilations itself, up to Dynamo's limit or `least`, since Dynamo counts across models.
    """

    def __init__(
        self,
        usual: Any,
        settings: Callable[[types.CodeType], dict[str, Any]],
        least: int,
        root: types.CodeType,
        around: Around | None,
        recurrent_model: Callable[[], object] | None,
    ) -> None:
        # torch expects to find the backend just below this.
        self._usual, self._torchdynamo_orig_backend = usual, usual._torchdynamo_orig_backend
        self._settings, self._least, self._root, self._around = settings, least, root, around
        self._recurrent_model = recurrent_model
        self._states: weakref.WeakKeyDictionary[types.CodeType, dict[str, int]] = weakref.WeakKeyDictionary()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._usual, name)

    def _clone_with_backend(self, splitter: Backend) -> "_FrameCompiler":
        """Inside DDP, torch would cut each graph at the gradients' buckets, and no piece would be in the bundle."""
        return self

    def __call__(self, frame: Any, entry: Any, hooks: Any, shared_state: Any, **kwargs: Any) -> Any:
        state = self._states.setdefault(frame.f_code, {"compilations": 0})
        if state["compilations"] >= max(torch.compiler.config.recompile_limit, self._least):
            return ConvertFrameReturn(apply_to_code=False)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch._dynamo.config.patch(self._settings(frame.f_code)))
            if self._around and frame.f_code is self._root:
                stack.enter_context(self._around(frame.f_locals["args"], frame.f_locals["kwargs"]))
            if not torch.cuda.is_available():
                from kopt._torch.serving.cpu_tracing import tracing_kernels

                stack.enter_context(tracing_kernels())
            if self._recurrent_model:
                from kopt._torch.serving.recurrent import tracing_recurrent_layers

                stack.enter_context(tracing_recurrent_layers(self._recurrent_model()))
            if frame.f_code is self._root:
                stack.enter_context(mock.patch.object(_running, "call_compilation", stack))
            stack.callback(setattr, _running, "watcher", None)
            hooks = dataclasses.replace(hooks, guard_export_fn=_guarded)
            result = self._usual(frame, entry, hooks, state, **kwargs)
            if _running.watcher and result.guarded_code:
                _running.watcher.compiled(result.guarded_code.code)
        state["compilations"] += 1
        return result


def is_compiling_call() -> bool:
    """Inside a backend: whether the frame is the call's outermost."""
    return _running.call_compilation is not None


def watch_frame(watcher: FrameWatcher) -> None:
    """Inside a backend that `is_compiling_call`: has it told of the rest of this compilation."""
    assert _running.call_compilation
    config = torch._dynamo.config
    _running.call_compilation.enter_context(config.patch({_SLOW_GUARD: False} if hasattr(config, _SLOW_GUARD) else {}))
    _running.watcher = watcher


def _guarded(guards: object) -> None:
    if _running.watcher:
        _running.watcher.guarded()


def recompile_unless(holds: Callable[[], bool], description: str) -> None:
    """Inside a backend: adds a guard to the frame that is being compiled."""

    def install(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [description], None)

    torch._guards.TracingContext.get().guards_context.dynamo_guards.add(GlobalStateSource().make_guard(install))
