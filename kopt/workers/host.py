"""The process that holds the model: tracing it, profiling it and handing out its activations."""

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from kopt.errors import KoptError, ResourceError, SpecError, UsageError
from kopt.gates.state import preserved
from kopt.graph import internals
from kopt.graph.environment import environment
from kopt.graph.fingerprint import fingerprint
from kopt.graph.trace import trace
from kopt.graph.weights import owned_tensors
from kopt.profile.ceilings import measure_ceilings
from kopt.profile.launches import profile_launches
from kopt.runtime.compiled import Source
from kopt.runtime.signature import arguments_of
from kopt.spec import Call, Spec, as_calls
from kopt.workers import tensors
from kopt.workers.device import lock_for, using
from kopt.workers.jobs import Profile, Settings, Subject, Target, Trace, TracedCall, TracedGraph
from kopt.workers.loader import load_spec, user_error
from kopt.workers.prover import Prover

_hosts: dict[str, "Host"] = {}
_tokens = itertools.count()


@dataclass
class _Seen:
    """A graph, with the inputs of its first run in a call."""

    source: Source
    runs: int = 0


class Host:
    def __init__(self, spec: Spec, settings: Settings, name: str | None = None) -> None:
        if not callable(spec.model):
            raise SpecError(f"The model is a {type(spec.model).__name__}. Give an nn.Module or a function.")
        self.spec, self.settings = spec, settings
        self.name = name or getattr(spec.model, "__name__", type(spec.model).__name__)
        if any(map(torch.nn.parameter.is_lazy, owned_tensors(spec.model))):
            raise SpecError("The model has lazy layers that are not initialised. Call it once, then build.")
        self.calls = list({arguments_of(call.args, call.kwargs): call for call in as_calls(spec.inputs)}.values())
        devices = {tensor.device for tensor in self._tensors()} - {torch.device("cpu")}
        if len(devices) > 1 or any(device.type != "cuda" for device in devices):
            raise SpecError(
                f"The model and its inputs are on {', '.join(sorted(map(str, devices)))}. "
                "Put them on one CUDA GPU, or on the CPU."
            )
        self.device = devices.pop() if devices else torch.device("cpu")
        try:
            self.config = internals.inductor_config(settings.compile)
        except RuntimeError as error:
            cause = str(error).split(", known options")[0].rstrip(".")
            raise UsageError(f"torch.compile refuses the compile arguments: {cause}. Correct them.") from None
        self._graphs: list[list[_Seen]] = []
        self._prover: tuple[int, Prover] | None = None

    def trace(self) -> Trace:
        calls = tuple(
            TracedCall(
                arguments_of(call.args, call.kwargs),
                tuple(TracedGraph(fingerprint(seen.source.graph), seen.source.graph, seen.runs) for seen in graphs),
            )
            for call, graphs in zip(self.calls, self._traced(), strict=True)
        )
        with using(self.device):
            content = tensors.digest(self._tensors())
        shape = [(call.arguments, [(graph.fingerprint, graph.runs) for graph in call.graphs]) for call in calls]
        content += " with draw" if self.spec.draw else ""
        digest = hashlib.sha256(repr((shape, content)).encode()).hexdigest()
        warnings = []
        if isinstance(self.spec.model, torch.nn.Module) and self.spec.model.training:
            warnings.append("The model is in train mode. Call model.eval() first if it serves in eval mode.")
        if not all(call.graphs for call in calls):
            warnings.append("torch.compile captures no graph of a call, so nothing in that call can be replaced.")
        if any(
            not traced.graph.nodes[i].tensor for call in calls for traced in call.graphs for i in traced.graph.inputs
        ):
            warnings.append("A graph has an input of no fixed shape, and ops on it stay. Drop mark_dynamic, if used.")
        target = Target(environment(self.device), self.device.index or 0)
        return Trace(self.name, target, calls, digest, tuple(warnings))

    def profile(self) -> Profile:
        graphs = self._traced()
        with using(self.device), self._blame("torch.compile fails on the model"):
            found = [
                [profile_launches(_fresh(seen.source), self.config, self.device) for seen in call] for call in graphs
            ]
            ceilings = measure_ceilings(self.device)
        launches = tuple(tuple(launches for launches, _ in call) for call in found)
        return Profile(launches, tuple(tuple(sources for _, sources in call) for call in found), ceilings)

    def export(self, call: int, graph: int, files: dict[int, str]) -> None:
        source = self._traced()[call][graph].source
        wanted = {source.origins[number]: path for number, path in files.items()}
        lock = lock_for(self.device)

        class Export(fx.Interpreter):
            def run_node(self, node: fx.Node) -> Any:
                value: Any = super().run_node(node) if wanted else None
                if node in wanted:
                    content = tensors.raw_bytes(value).cpu()
                    with lock.released():
                        tensors.write(content, wanted.pop(node))
                return value

        with using(self.device), internals.autocast_off(), self._same_random_numbers():
            Export(source.module).run(*_fresh(source).inputs)

    def prover(self, call: int) -> Prover:
        if self._prover is None or self._prover[0] != call:
            self._prover = call, Prover(self.spec, self.calls[call], self.settings, self.device)
        return self._prover[1]

    def _tensors(self) -> list[torch.Tensor]:
        leaves = internals.tree_leaves([(call.args, call.kwargs) for call in self.calls])
        return [*owned_tensors(self.spec.model), *(leaf for leaf in leaves if isinstance(leaf, torch.Tensor))]

    def _traced(self) -> list[list[_Seen]]:
        if not self._graphs:
            with using(self.device):
                self._graphs = [self._trace_call(call) for call in self.calls]
        return self._graphs

    def _trace_call(self, call: Call) -> list[_Seen]:
        model, graphs = self.spec.model, dict[str, _Seen]()

        def backend(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
            traced = trace(module, inputs)
            graph, origins = traced.convert(model)
            key = fingerprint(graph)

            def run(*args: Any) -> Any:
                if key not in graphs:
                    graphs[key] = _Seen(_fresh(Source(traced.module, graph, origins, args, args, traced.static)))
                graphs[key].runs += 1
                return traced.module(*args)

            return traced.bind(run)

        fullgraph = bool(self.settings.compile.get("fullgraph"))
        steps = {
            "The model fails on its own example inputs": model,
            "torch.compile fails on the model": internals.compile_apart(model, backend, False, fullgraph),
        }
        for failure, fn in steps.items():
            context = self.spec.context or contextlib.nullcontext
            with self._blame(failure), context(), preserved(model, call), self._same_random_numbers():
                fn(*call.args, **call.kwargs)
        return list(graphs.values())

    @contextlib.contextmanager
    def _same_random_numbers(self) -> Iterator[None]:
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            torch.manual_seed(self.settings.seed)
            yield

    @contextlib.contextmanager
    def _blame(self, failure: str) -> Iterator[None]:
        try:
            yield
        except KoptError:
            raise
        except torch.OutOfMemoryError as error:
            raise ResourceError(
                f"The GPU ran out of memory: {user_error(error)}. Free it, or build smaller."
            ) from error
        except Exception as error:  # the user's code, or the compiler on it
            raise SpecError(f"{failure}: {user_error(error)}. Fix that first, then build again.") from error


def _fresh(source: Source) -> Source:
    """With its own copies of the inputs that the graph writes."""
    written = {next(node.reads()) for node in source.graph.nodes if node.op == "aten.copy_.default"}
    inputs = [
        x.new_empty_strided(x.shape, x.stride()).copy_(x) if i in written else x for i, x in enumerate(source.inputs)
    ]
    # Outside inference mode, the compiler cannot make a stand-in for an inference tensor that requires gradients.
    inputs = [x.detach() if isinstance(x, torch.Tensor) and x.is_inference() else x for x in inputs]
    return Source(source.module, source.graph, source.origins, inputs, inputs, source.static)


@contextlib.contextmanager
def hosting(spec: Spec, settings: Settings) -> Iterator[Subject]:
    """Makes a live model the subject of jobs that run in this process."""
    token = f"live-{next(_tokens)}"
    _hosts[token] = Host(spec, settings)
    try:
        yield Subject(token, settings)
    finally:
        del _hosts[token]


def host_for(subject: Subject) -> Host:
    if isinstance(subject.spec, str):
        return _hosts[subject.spec]
    key, ref = repr(subject), subject.spec
    if key not in _hosts:
        gpu = ref.device != "cpu" and torch.cuda.is_available()
        with lock_for(torch.device("cuda", 0)).held() if gpu else contextlib.nullcontext():
            spec = load_spec(ref, subject.settings.seed)
        host = Host(spec, subject.settings, ref.text.rpartition("/")[2])
        if ref.device and ref.device != host.device.type:
            raise SpecError(
                f"--device is {ref.device}, and the factory's model is on {host.device}. "
                "A factory's model is used as returned, so move it there in the factory."
            )
        _hosts[key] = host
    return _hosts[key]
