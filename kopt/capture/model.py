"""A model with its example calls or workload: tracing them, and saving the tensors that their graphs compute."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from msgspec import structs
from torch import fx

from kopt._torch.serving import inductor
from kopt._torch.serving.ops import tree_leaves
from kopt._torch.serving.tracing import autocast_off
from kopt.bundle.schema import Argument
from kopt.capture import tensor_files
from kopt.capture.blame import blame, own_work
from kopt.capture.captured import CapturedCall, with_own_inputs
from kopt.capture.graphs import capture, run_without_kopt
from kopt.capture.groups import Group, Grouper
from kopt.capture.recording import Recording, record
from kopt.capture.runs import own_kernels, seeded, user_context
from kopt.capture.schema import Settings, Target, Trace, TracedCall
from kopt.capture.switches import Switches
from kopt.errors import SpecError, UsageError
from kopt.graph.eager import Eager
from kopt.graph.environment import environment
from kopt.graph.launch import own_launch
from kopt.graph.weights import is_holder, owned_tensors, weights_owner
from kopt.runtime.helion import function_of, generate, helion_code, is_helion, signature
from kopt.runtime.signature import arguments_of
from kopt.runtime.snapshot import Reachable
from kopt.spec import Spec, as_calls, is_workload
from kopt.workers.device import lock_for, using
from kopt.workers.exclusive import is_exclusive


class CapturedModel:
    """It is checked when it is made, and traced when its calls are first needed."""

    def __init__(self, spec: Spec, settings: Settings, name: str | None = None) -> None:
        workload = is_workload(spec.inputs)
        if not (callable(spec.model) or (workload and is_holder(spec.model))):
            raise SpecError(
                f"The model is a {type(spec.model).__name__}. Give an nn.Module or a function. With a workload, an "
                "object that holds modules will do too."
            )
        self.spec, self.settings = spec, settings
        self.name = name or getattr(spec.model, "__name__", type(spec.model).__name__)
        self.owner = weights_owner(spec.model, by_module=workload)
        if any(map(torch.nn.parameter.is_lazy, owned_tensors(self.owner))):
            raise SpecError("The model has lazy layers that are not initialised. Call it once, then build.")
        self._examples = [] if workload else as_calls(spec.inputs)
        self.recording = self._record() if workload else None
        self.device = self._device()
        self.grouper = Grouper(spec, settings, self.device)
        try:
            self.config = inductor.config_for(settings.compile)
        except RuntimeError as error:
            cause = str(error).split(", known options")[0].rstrip(".")
            raise UsageError(f"torch.compile refuses the compile arguments: {cause}. Correct them.") from None
        self._generated = self._generate_from_helion() if is_helion(spec.model) else {}
        if self._generated:
            self.spec = dataclasses.replace(spec, model=function_of(self._generated.values()))
            self.grouper, self.owner = Grouper(self.spec, settings, self.device), self.spec.model

    @functools.cached_property
    def calls(self) -> list[CapturedCall]:
        with self.working("tracing the model"):
            return capture(self._groups, self.grouper, self.owner, self.settings, self.device)

    @functools.cached_property
    def _groups(self) -> list[Group]:
        grouper = self.grouper
        return grouper.of_workload(self.recording.kinds) if self.recording else grouper.of_examples(self._examples)

    def trace(self) -> Trace:
        calls = tuple(captured.describe() for captured in self.calls)
        if self._generated:
            calls = tuple(structs.replace(call, generated=self._generated[call.arguments]) for call in calls)
        with using(self.device):
            content = tensor_files.digest([*owned_tensors(self.owner), *self._given()])
        shape = [
            (call.entry, call.arguments, call.bounds, call.example, [(x.fingerprint, x.runs) for x in call.graphs])
            for call in calls
        ]
        content += " with draw" if self.spec.draw else ""
        digest = hashlib.sha256(repr((shape, content)).encode()).hexdigest()
        target = Target(environment(self.device, self.settings.frozen), self.device.index or 0)
        exclusive = self.device.type == "cuda" and is_exclusive(target.index)
        warnings = (*_warnings(self._is_training(), calls), *dict.fromkeys(self.grouper.notes))
        return Trace(self.name, target, calls, digest, warnings, exclusive, self.recording is not None)

    def export(self, call: int, graph: int, files: dict[int, str], sample: int = 0) -> None:
        """Runs a graph, and writes the value of each node in `files` to its path."""
        source = self.calls[call].runs[sample].graphs[graph].source
        wanted = {source.origins[number]: path for number, path in files.items()}
        writer = tensor_files.TensorWriter(lock_for(self.device))

        class Export(Eager):
            def run_node(self, node: fx.Node) -> Any:
                value: Any = super().run_node(node) if wanted else None
                if node in wanted:
                    writer.add(self.as_traced(node, value), wanted.pop(node))
                return value

        device = self.device
        with using(device), own_kernels(device), autocast_off(), seeded(self.settings.seed, device):
            Export(source.module)(*with_own_inputs(source).inputs)
        writer.flush()

    @contextlib.contextmanager
    def working(self, doing: str) -> Iterator[None]:
        """Around kopt's own work on the model. It holds the device, and an error says who is at fault."""

        def without_kopt() -> None:
            with lock_for(self.device).held(), torch.no_grad():  # `using` would patch the compilers
                run_without_kopt(self._groups, self.settings, self.device)

        with own_work(doing, self.device, without_kopt), using(self.device):
            yield

    def _record(self) -> Recording:
        if self.spec.draw:
            raise SpecError("A workload's own calls are gate 3's draws, so `draw` is not needed. Leave it out.")
        if is_helion(self.spec.model):
            raise SpecError("A Helion kernel is built for fixed shapes. Give a list of inputs, not a workload.")
        device = self._device()
        recording = own_work("recording the workload", device, lambda: None)
        with recording, using(device), own_kernels(device), seeded(self.settings.seed, device), user_context(self.spec):
            found = record(self.spec.model, self.spec.inputs)
        self._examples = [call for kind in found.kinds for call in kind.calls]
        return found

    def _is_training(self) -> bool:
        if not self.recording:
            return Switches(self.spec.model).training
        return any(x.group.kind and x.group.kind.switches.training and x.runs[0].graphs for x in self.calls)

    def _device(self) -> torch.device:
        devices = {tensor.device for tensor in self._tensors()} - {torch.device("cpu")}
        if len(devices) > 1 or any(device.type != "cuda" for device in devices):
            raise SpecError(
                f"The model and its inputs are on {', '.join(sorted(map(str, devices)))}. "
                "Put them on one CUDA GPU, or on the CPU."
            )
        return devices.pop() if devices else torch.device("cpu")

    def _generate_from_helion(self) -> dict[tuple[Argument, ...], str]:
        if self.spec.dynamic_shapes is not None:
            raise SpecError("A Helion kernel is built for fixed shapes. Give a list of inputs, not dynamic_shapes.")
        calls = {arguments_of(call.args, call.kwargs): signature(call.args, call.kwargs) for call in self._examples}

        def without_kopt() -> None:
            for call in calls.values():
                with blame("Helion fails on the kernel"):
                    helion_code(self.spec.model, call)

        with own_work("reading the Helion kernel", self.device, without_kopt), using(self.device):
            return {arguments: generate(self.spec.model, call) for arguments, call in calls.items()}

    def _tensors(self) -> list[torch.Tensor]:
        leaves = tree_leaves([(call.args, call.kwargs) for call in self._examples])
        return [*owned_tensors(self.owner), *(leaf for leaf in leaves if isinstance(leaf, torch.Tensor))]

    def _given(self) -> Iterator[torch.Tensor]:
        """The calls' tensors, with those inside a cache or another object."""
        return (tensor for call in self._examples for tensor in Reachable(None, call).tensors.values())


def _warnings(training: bool, calls: Sequence[TracedCall]) -> tuple[str, ...]:
    warnings = []
    if training:
        warnings.append("The model is in train mode. Call model.eval() first if it serves in eval mode.")
    for entry in dict.fromkeys(call.entry for call in calls if not call.graphs):
        subject = f"a call of {entry}" if entry else "a call"
        warnings.append(f"torch.compile captures no graph of {subject}, so nothing in that call can be replaced.")
    fixed = [traced.graph for call in calls if not call.bounds for traced in call.graphs]
    if any(not graph.nodes[i].tensor for graph in fixed for i in graph.inputs):
        warnings.append("A graph has an input of no fixed shape, and ops on it stay. Declare it in dynamic_shapes.")
    nodes = (node for call in calls for traced in call.graphs for node in traced.graph.nodes)
    kept = dict.fromkeys((own_launch(node).name, node.obstacle) for node in nodes if node.obstacle)
    warnings += [f"The kernel {name} stays as it is, because {obstacle}." for name, obstacle in kept]
    return tuple(warnings)
