"""Falling back: each reason why a bundle may not serve, and what runs in its place.

A model can fall back at four points. The reasons below come in the same order.

1. At load, `bundle_choice.server_for` finds that the bundle is not for this machine or model, which gets a
   `PlainServer`.
2. Before a call, `server.BundleServer` finds that the bundle lacks its module, or `routing.Router` its arguments.
3. When Dynamo hands over a graph of a covered call, `backend.Backend.covered` finds that it cannot be stitched.
4. After a covered call, `Fallbacks.ran_without_graphs` learns that Dynamo never ran the bundle's graphs.

The last three are misses, and `on_miss` says what runs. This is the way out when kopt fails, so it patches nothing.
"""

import contextlib
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from kopt._torch.serving.compiled_module import unusual_stance
from kopt.bundle.calls import describe_call
from kopt.bundle.compat import uses_cuda_graphs
from kopt.bundle.schema import Argument
from kopt.errors import FallbackWarning, IncompatibleBundle
from kopt.runtime.load_options import OnMiss
from kopt.runtime.status import CallCounts, CallPath, Status, add_reason


def other_machine(path: str, difference: str) -> str:
    return f"{path}: {difference.rstrip('.')}. To prove it here: kopt verify {path} SPEC --stamp -o NEW.kopt"


def missing_entry_point(path: str, built_for: str, entry: str) -> str:
    lack = f"has no module `{entry}`" if entry else "cannot be called"
    return f"{path} was built for a {built_for}, and this model {lack}. Load it with the same kind of model."


def no_entry_point(path: str, entries: Sequence[str]) -> str:
    known = ", ".join(entry or "the model itself" for entry in entries[:4]) + ", ..." * (len(entries) > 4)
    return (
        f"{path}: this module is not among those that the bundle serves ({known}). Build with a workload that calls it."
    )


def uncovered_call(entry: str, difference: str | None) -> str:
    if difference is None:
        return "The bundle serves only modules inside the model. Build with a workload that calls the model itself."
    return f"{difference}{f', in {entry}' if entry else ''}. Build with such a call."


def unsteady_call(arguments: Sequence[Argument], times: int) -> str:
    return (
        f"The call {describe_call(arguments)} has brought new graphs {times} times, so the bundle no longer serves it. "
        "Its graphs depend on values or on state, as after .item() or a boolean mask."
    )


def gradients_on() -> str:
    return "Gradients are on, and a bundle is for inference. Call the model under torch.no_grad()."


def unusable_replacement(error: Exception) -> str:
    return f"A replacement cannot be used. {error}"


def other_autocast(now: Sequence[tuple[str, str]], built: Sequence[tuple[str, str]]) -> str:
    ours, theirs = (", ".join(f"{dtype} on {kind}" for kind, dtype in one) or "off" for one in (now, built))
    return f"autocast: it is {ours}, and the bundle's is {theirs}. Call the model as it was built."


def unknown_graph(training: bool) -> str:
    if training:
        return "The model's graph is not among the bundle's, and the model is in train mode. Call model.eval()."
    return (
        "The model's graph is not among the bundle's: its code, state, weight types, hooks or autocast differ from "
        "the build's. Call it as it was built, or build it again."
    )


def graphs_never_ran(path: CallPath) -> str:
    return (
        f"A call ran {'eagerly' if path == 'eager' else 'without some of its graphs'}: the model took another "
        "branch than in the build, or Dynamo does not compile its code. Dynamo stops under a dispatch mode, when "
        "it is disabled, and past a function's recompile limit. TORCH_LOGS=dynamo shows which."
    )


class CurrentCall(threading.local):
    """How this thread's latest call is being served. `miss` is the reason why it fell back, if it did.

    A graph that can be replayed leaves itself in `graph`, with its recording and its inputs.
    """

    path: CallPath = "eager"
    miss: str | None = None
    graph: tuple[Any, Any, Sequence[Any]] | None = None


class Fallbacks:
    """The fallbacks of one loaded model."""

    def __init__(self, on_miss: OnMiss = "compile") -> None:
        self.on_miss, self.current = on_miss, CurrentCall()
        self.reasons: dict[str, None] = {}
        self._collectors: dict[int, list[str]] = {}

    def miss(self, reason: str, may_raise: bool = True) -> None:
        for misses in list(self._collectors.values()):
            misses.append(reason)
        if self.on_miss == "raise" and may_raise:
            raise IncompatibleBundle(reason)
        self.current.miss = reason
        self.report(reason)

    @contextlib.contextmanager
    def collecting(self) -> Iterator[list[str]]:
        """The reason for each miss inside the block, on any thread."""
        misses: list[str] = []
        self._collectors[id(misses)] = misses
        try:
            yield misses
        finally:
            del self._collectors[id(misses)]

    def ran_without_graphs(self, path: CallPath) -> None:
        """Dynamo can leave a call, or a part of it, to eager mode without ever asking a backend."""
        if stance := unusual_stance():  # the user's own wish, so it is no miss
            self.report(f"The compiler's stance is {stance}, so the bundle did not serve a call.")
        else:  # where the bundle served a part of it, nothing is raised
            self.miss(graphs_never_ran(path), may_raise=path == "eager")

    def report(self, reason: str) -> None:
        """Only the first is a warning; `kopt.status` and the log have them all."""
        if add_reason(self.reasons, reason) and len(self.reasons) == 1:
            warnings.warn(f"{reason} kopt.status() lists further fallbacks.", FallbackWarning, stacklevel=2)


class PlainServer:
    """Serves a model with torch.compile itself, and the bundle's `arguments` for it. `reason` says why."""

    def __init__(
        self,
        model: Any,
        arguments: Mapping[str, Any] = {},
        reason: str | None = None,
        sha256: str | None = None,
    ) -> None:
        try:
            compiled = torch.compile(model, **arguments) if callable(model) else model
        except RuntimeError:  # another torch version may not know them, which must not stop a fallback
            arguments, compiled = {}, torch.compile(model)
        self._run = compiled.forward if isinstance(compiled, torch.nn.Module) else compiled
        self.uses_cuda_graphs = uses_cuda_graphs(arguments)
        self._calls, self.fallbacks, self._sha256 = CallCounts(), Fallbacks(), sha256
        if reason:
            self.fallbacks.report(f"{reason}\nUsing plain torch.compile.")

    def serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self._run(*args, **kwargs)
        next(self._calls.counters["eager" if unusual_stance() == "force_eager" else "compiled"])
        return result

    def expose(self, name: str, value: Any) -> Any:
        """As on torch.compile's result, a method is the model's own."""
        return value

    def range_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """No call lies in a range."""

    def refresh(self) -> None:
        """Nothing is prepared."""

    def status(self) -> Status:
        return Status((), tuple(self.fallbacks.reasons), self._calls.read(), self._sha256)
