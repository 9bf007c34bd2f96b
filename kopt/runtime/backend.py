"""A loaded model's backend for Dynamo. It decides whether each graph gets the bundle's replacements or falls back."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx

from kopt._torch.serving.dynamo import recompile_unless
from kopt._torch.serving.graph_trees import in_turn
from kopt._torch.serving.tensors import storage_id
from kopt.bundle.compat import mismatch
from kopt.bundle.schema import CoveredCall
from kopt.errors import ReplacementError
from kopt.graph.environment import environment, unguarded_flags
from kopt.runtime import fallback
from kopt.runtime.compiler import Compiler, DynamoGraph
from kopt.runtime.stitching import Compiled

if TYPE_CHECKING:
    from kopt.runtime.ranges import CallRange
    from kopt.runtime.replay import Replayer


class Backend:
    """Each function that it returns notes its path in the current call. `applied` holds ids of replacements."""

    def __init__(self, compiler: Compiler, fallbacks: fallback.Fallbacks, replayer: "Replayer | None") -> None:
        self.compiler, self.fallbacks, self.replayer = compiler, fallbacks, replayer
        self._accept = replayer.accept if replayer else lambda module, inputs: None
        self.applied: dict[str, None] = {}

    def plain(self, module: fx.GraphModule, inputs: list[Any]) -> Compiled:
        """What torch.compile would run."""
        return self._plain(DynamoGraph(module, inputs))

    def unchanged(self, module: fx.GraphModule, inputs: list[Any]) -> Compiled:
        """For a graph of a covered call that has no replacements."""
        graph = DynamoGraph(module, inputs, replayed=self._accept(module, inputs))
        return _replaying(graph, self._plain(graph))

    def covered(
        self,
        calls: Sequence[CoveredCall],
        call_range: "CallRange | None",
        awaited: set[str],
        on_unknown: Callable[[str], None],
        module: fx.GraphModule,
        inputs: list[Any],
    ) -> Compiled:
        """For a graph of one of these calls. If the bundle has it, its fingerprint is taken out of `awaited`."""
        placements = {one.fingerprint: self.compiler.placements(one) for call in calls for one in call.graphs}
        graph = DynamoGraph(module, inputs, placements, call_range)
        if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in inputs):
            return self._miss(graph, fallback.gradients_on())
        if difference := self._changed_since_load(inputs):
            _guard(unguarded_flags())
            return self._miss(graph, difference)
        graph.replayed = self._accept(module, inputs)
        try:
            metadata, compiled = self.compiler.stitched(graph)
        except ReplacementError as error:  # gate 1 traced it in the build's mode, and this may be the other
            return self._miss(graph, fallback.unusable_replacement(error))
        if (found := metadata.fingerprint) not in placements:
            on_unknown(found)
            return self._miss(graph, self._why_unknown(calls[0]))
        awaited.discard(found)
        if compiled is None:
            return _replaying(graph, self._plain(graph))
        _guard(unguarded_flags(metadata.replaced))
        self.applied |= dict.fromkeys(placement.replacement for placement in placements[found])
        current = self.fallbacks.current

        def run(*args: Any) -> Any:
            if current.miss is None:
                current.path = "optimised"
            return compiled(*args)

        least = {one.fingerprint: call.least for call in calls for one in call.graphs}[found]
        if not least:
            return _replaying(graph, run)
        dimensions, fixed, plain = metadata.dimensions, metadata.fixed, self._plain(graph)

        def by_size(*args: Any) -> Any:
            return (run if math.prod([args[i] for i in dimensions], start=fixed) >= least else plain)(*args)

        return _replaying(graph, by_size)

    def for_steps(self, backend: Callable[..., Compiled]) -> Callable[..., Compiled]:
        """One of those above, for a workload, whose every request may bring a new cache."""
        if not self.compiler.uses_cuda_graphs:
            return backend
        from kopt._torch.serving.static_caches import with_bounded_graphs, with_static_caches

        backend = with_static_caches(backend)
        return with_bounded_graphs(backend, self.replayer.note_limit) if self.replayer else backend

    def _why_unknown(self, covered: CoveredCall) -> str:
        from kopt.runtime.examples import current_mode

        if covered.example and (now := current_mode().autocast) != (built := covered.example.mode.autocast):
            return fallback.other_autocast(now, built)
        model = getattr(self.compiler.model, "__self__", self.compiler.model)
        training = isinstance(model, torch.nn.Module) and any(x.training for x in model.modules() if x is not model)
        return fallback.unknown_graph(training)

    def _changed_since_load(self, inputs: Sequence[Any]) -> str | None:
        """Dynamo compiles again when precision flags or the device change, so the check at load is repeated."""
        evidence = self.compiler.bundle.evidence
        gpu = next((x.device for x in inputs if isinstance(x, Tensor) and x.is_cuda), None)
        if gpu is None and any(one.environment.device == "cuda" for one in evidence):
            return None  # a model on a GPU may have graphs on the CPU
        return mismatch(evidence, environment(gpu or torch.device("cpu")))

    def _plain(self, graph: DynamoGraph) -> Compiled:
        compiled, current = self.compiler.plain(graph), self.fallbacks.current

        def run(*args: Any) -> Any:
            current.path = "compiled"
            return compiled(*args)

        return run

    def _miss(self, graph: DynamoGraph, reason: str) -> Compiled:
        fallbacks, graph.replayed = self.fallbacks, None
        instead = self._plain(graph) if fallbacks.on_miss == "compile" else graph.module.forward

        def run(*args: Any) -> Any:
            fallbacks.miss(reason)
            fallbacks.current.path = "eager"
            return instead(*args)

        return run


def _replaying(graph: DynamoGraph, code: Compiled) -> Compiled:
    return graph.replayed.around(code) if graph.replayed else code


def with_own_outputs(backend: Callable[..., Compiled]) -> Callable[..., Compiled]:
    """A CUDA graph overwrites its last outputs. A workload keeps them, and so does the caller of a recurrent layer."""

    def compile_graph(module: fx.GraphModule, inputs: list[Any]) -> Compiled:
        compiled = backend(module, inputs)
        if getattr(compiled, "has_own_outputs", False):
            return compiled
        device = next((x.device for x in inputs if isinstance(x, Tensor) and x.is_cuda), None)
        made: list[bool] = []  # which outputs are no view of an input, which is the same in every call

        def run(*args: Any) -> list[Any]:
            with in_turn(device):
                outputs = compiled(*args)
                if not made:
                    given = {storage_id(x) for x in args if isinstance(x, Tensor)}
                    made[:] = [isinstance(x, Tensor) and storage_id(x) not in given for x in outputs]
                return [x.clone() if is_made else x for x, is_made in zip(outputs, made, strict=True)]

        return run

    return compile_graph


def _guard(read: Callable[[], object] | None) -> None:
    """Has Dynamo compile the frame again once `read` gives something else."""
    if read:
        now = read()
        recompile_unless(lambda: read() == now, f"precision flags == {now}")
