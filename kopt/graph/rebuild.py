"""A region in the plain-data form of `ir` as a module that runs. Only a build needs this."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import torch
import triton
import triton.language as tl
from torch import fx
from triton.runtime.autotuner import Autotuner

from kopt._torch.serving.interpreter import run_on_cpu
from kopt._torch.serving.recurrent import RECURRENT_OPS
from kopt._torch.serving.triton_launches import functional_launch, kernel_table
from kopt.graph.ir import LAUNCH, Arg, Atom, Const, Graph, Node, Ref
from kopt.graph.kernels import OPTIONS, execute
from kopt.graph.launch import OwnLaunch, own_launch
from kopt.graph.own_kernels import ENTRY

_RECURRENT = {name: op for op, name in RECURRENT_OPS.items()}


def to_module(graph: Graph) -> fx.GraphModule:
    """A module that runs a region. Its nodes are in the region's order, and it returns a tuple."""
    built = fx.Graph()
    made: list[fx.Node] = []

    def value(arg: Arg) -> Any:
        if isinstance(arg, tuple):
            return [value(atom) for atom in arg]
        if isinstance(arg, Const):
            forms: dict[str, Any] = {"torch": functools.partial(getattr, torch), "device": torch.device, "float": float}
            return forms[arg.kind](arg.value)
        return made[arg.node] if isinstance(arg, Ref) else arg

    for number, node in enumerate(graph.nodes):
        if node.is_input:
            made.append(built.placeholder(f"input{number}"))
            continue
        if node.op == LAUNCH:
            made.append(built.call_function(functional_launch, (), _launch_keywords(graph, node, made)))
            continue
        target: Any = operator.getitem if node.op == "getitem" else operator.attrgetter(node.op)(torch.ops)
        kwargs = {name: value(arg) for name, arg in node.kwargs.items()}
        made.append(built.call_function(_RECURRENT.get(node.op, target), tuple(map(value, node.args)), kwargs))
    built.output(tuple(made[i] for i in graph.outputs))
    return fx.GraphModule(torch.nn.Module(), built)


def _launch_keywords(graph: Graph, node: Node, made: Sequence[fx.Node]) -> dict[str, Any]:
    """The keywords of torch's form, given the fx node for each number."""
    launch, reads = own_launch(node), list(node.reads())
    kernel = _kernel(str(node.args[0]), graph.tensor(reads[0]).device)
    return {
        "kernel_idx": kernel_table.add_kernel(kernel),
        "constant_args_idx": kernel_table.add_constant_args(_values(launch.scalars)),
        "grid": [config.grid for config in launch.configs],
        "tma_descriptor_metadata": {},
        "kwargs": {name: made[read] for name, read in zip(launch.tensors, reads, strict=True)},
        "tensors_to_clone": list(launch.written),
    }


@functools.lru_cache(maxsize=128)
def _kernel(text: str, device: str) -> Autotuner:
    launch = msgspec.json.decode(text, type=OwnLaunch)
    kernel = execute(launch.source + ENTRY)[launch.name]
    configs = [
        triton.Config(
            {name: value for name, value in settings.items() if name in kernel.arg_names},
            **{name: settings[name] for name in OPTIONS},
        )
        for settings in (_values(config.settings) for config in launch.configs)
    ]
    # Tuning runs the kernel many times, and it may add to what it writes.
    tuner = triton.autotune(configs, key=[], restore_value=list(launch.written) if len(configs) > 1 else None)(kernel)
    if device == "cpu":
        tuner.run = functools.partial(run_on_cpu, tuner)
    return tuner


def _values(atoms: Mapping[str, Atom]) -> dict[str, Any]:
    def value(x: Const) -> Any:
        return float(x.value) if x.kind == "float" else getattr(tl, x.value)

    return {name: value(x) if isinstance(x, Const) else x for name, x in atoms.items()}
