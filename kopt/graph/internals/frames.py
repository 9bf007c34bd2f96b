"""Dynamo: compiling a model's frames apart from every other caller's."""

import contextlib
import functools
import itertools
import sys
import threading
import traceback
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
import torch._dynamo
from torch import fx
from torch._dynamo import convert_frame
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.types import ConvertFrameReturn
from torch.fx import _symbolic_trace

from kopt.graph.internals.launches import tracing_kernels
from kopt.graph.internals.recurrent import tracing_recurrent_layers

Backend = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]
Around = Callable[[Any, Any], contextlib.AbstractContextManager[Any]]

# Static compilation needs one entry for each shape that a shared frame meets, so Dynamo's 8 would be too few.
_STATIC_COMPILE_LIMIT = 64
_serial = itertools.count()


def compile_apart(
    model: Callable[..., Any],
    backend: Backend,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    around: Around | None = None,
    recurrent: bool = False,
) -> Callable[..., Any]:
    """Like torch.compile, with a limit on recompilation and a history of shapes that no other caller shares.

    A call's first graph is compiled inside `around(args, kwargs)`. With `recurrent`, such layers stay in the graph.
    """

    def forward(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    code = forward.__code__.replace(co_name=f"forward_{next(_serial)}")
    own = types.FunctionType(code, forward.__globals__, closure=forward.__closure__)
    turn, kept = _Turn() if around else None, _Kept(backend)
    context: Any = torch._dynamo.optimize(
        _held_weakly(weakref.ref(kept), turn), nopython=fullgraph, dynamic=dynamic or None
    )
    if hasattr(context, "callback"):  # absent under TORCHDYNAMO_DISABLE
        callback = context.callback
        arounds = {code: around} if around else {}
        usual = callback._torchdynamo_orig_backend
        layers = _whole_layers(weakref.ref(model)) if recurrent else contextlib.nullcontext
        callback._torchdynamo_orig_backend = _OwnLimit(usual, dynamic is False, arounds, layers)
    compiled = context(own)
    compiled._kopt_kept = kept
    patient = functools.partial(_patiently, compiled)
    return functools.partial(turn.take, patient) if turn else patient


def _whole_layers(model: Callable[[], object]) -> Callable[[], contextlib.AbstractContextManager[None]]:
    return lambda: tracing_recurrent_layers(model())


def _patiently(compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Torch 2.11 refuses a call while any thread traces a graph. None of the model has run then, so it can wait."""
    while True:
        try:
            return compiled(*args, **kwargs)
        except RuntimeError as error:
            at_entry = len(list(traceback.walk_tb(error.__traceback__))) == 2
            if not (at_entry and "FX to symbolically trace" in str(error)):
                raise
            with convert_frame.compile_lock:
                if _symbolic_trace.is_fx_symbolic_tracing():  # so it was no compilation that traced
                    raise


class _Kept:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.graphs: list[Callable[..., Any]] = []


def _held_weakly(kept: Callable[[], Any], turn: "_Turn | None") -> Backend:
    """Dynamo's caches are never collected, and would keep a dropped model's weights alive through its backend."""

    def backend(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        kept().graphs.append(compiled := kept().backend(module, inputs))
        graph: Any = weakref.ref(compiled)

        def run(*args: Any) -> Any:
            if turn:
                turn.end()
            return graph()(*args)

        return run

    return backend


class _Turn:
    """One thread at a time looks for its graph. Dynamo reorders a frame's graphs on every hit, so a thread that is
    searching them meanwhile can miss its own, and compile it again."""

    def __init__(self) -> None:
        self._lock, self._holder = threading.Lock(), 0

    def take(self, compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.end()  # a model may call itself
        self._lock.acquire()
        self._holder = threading.get_ident()
        try:
            return compiled(*args, **kwargs)
        finally:
            self.end()

    def end(self) -> None:
        if self._holder == threading.get_ident():
            self._holder = 0
            self._lock.release()


class _OwnLimit:
    """Stands in front of Dynamo's frame compiler, where patching its config costs nothing on a cache hit.

    Dynamo counts compilations per code object, across models. Past its limit a frame runs any cached graph whose
    guards pass, whichever backend made it.
    """

    def __init__(self, compile_frame: Any, static: bool, arounds: Mapping[Any, Around], layers: Any) -> None:
        self._torchdynamo_orig_backend = compile_frame
        self.static, self.arounds, self.layers = static, arounds, layers
        self.counts: weakref.WeakKeyDictionary[types.CodeType, int] = weakref.WeakKeyDictionary()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._torchdynamo_orig_backend, name)

    def __call__(self, frame: Any, *args: Any, **kwargs: Any) -> Any:
        count = self.counts.get(frame.f_code, 0)
        if count >= max(torch._dynamo.config.recompile_limit, _STATIC_COMPILE_LIMIT if self.static else 0):
            return ConvertFrameReturn(apply_to_code=False)
        patch: dict[str, Any] = {"recompile_limit": sys.maxsize, "accumulated_recompile_limit": sys.maxsize}
        if self.static:
            patch |= {"automatic_dynamic_shapes": False, "assume_static_by_default": True}
        around = self.arounds.get(frame.f_code)
        inside = around(frame.f_locals["args"], frame.f_locals["kwargs"]) if around else contextlib.nullcontext()
        with torch._dynamo.config.patch(patch), inside, tracing_kernels(), self.layers():
            result = self._torchdynamo_orig_backend(frame, *args, **kwargs)
        self.counts[frame.f_code] = count + 1
        return result


@contextlib.contextmanager
def dynamic_axes(tensor: torch.Tensor, axes: Sequence[int]) -> Iterator[None]:
    """What Dynamo compiles inside the block leaves these sizes open. The tensor keeps no mark."""
    with mock.patch.dict(vars(tensor), _dynamo_weak_dynamic_indices=set()):
        torch._dynamo.maybe_mark_dynamic(tensor, list(axes))
        yield


def recompile_unless(holds: Callable[[], bool], description: str) -> None:
    """Inside a backend: adds a guard to the frame that is being compiled."""

    def install(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [description], None)

    torch._guards.TracingContext.get().guards_context.dynamo_guards.add(GlobalStateSource().make_guard(install))


def untraced(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, hidden from a Dynamo trace that encloses it."""
    return torch._dynamo.disable(fn)
