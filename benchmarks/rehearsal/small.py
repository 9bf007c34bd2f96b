"""A problem at toy sizes: what the rules propose for an H100, run in Triton's interpreter through gate 2."""

import ast
import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from msgspec import structs
from torch import fx

from benchmarks.gates.chance import Interpreted
from benchmarks.rehearsal.rows import Tried, fault
from benchmarks.speed.sizing import measure_size
from kopt._torch.serving.dynamo import compile_isolated
from kopt._torch.serving.recurrent import recurrent_layers
from kopt.bundle.schema import Environment
from kopt.capture.spec_loader import load_spec
from kopt.gates.region import RegionGate
from kopt.gates.static import split_inputs
from kopt.graph.convert import from_module
from kopt.graph.ir import Graph
from kopt.graph.printing import op_names
from kopt.graph.rebuild import to_module
from kopt.graph.regions import extract
from kopt.graph.replacement import LoadedReplacement
from kopt.graph.trace import trace, weight_positions
from kopt.rules import propose
from kopt.rules.conv import depthwise_conv, direct_conv, gemm_conv
from kopt.rules.cudnn import channels_last
from kopt.rules.reductions import extreme, fused, scan
from kopt.spec import SpecRef, as_calls

# The most that a global may be, by its name.
_MOST = {
    r"batch": 2,
    r"groups|head": 4,
    r"channels": 16,
    r"^(depth|D)(_in)?$": 8,
    r"^(height|width|H|W)(_in)?$": 14,
    r"": 48,
}
_MOST_BYTES = 1 << 21
_THRESHOLDS: list[tuple[Any, str, Any]] = [
    (fused, "LEAST_ELEMENTS", 1),
    (scan, "LEAST_PROGRAMS", 1),
    (extreme, "LEAST_COLUMNS", 1),
    (depthwise_conv, "_FEWEST_OUTPUTS", 1),
    (direct_conv, "_LEAST_FLOPS", 0),
    (gemm_conv, "can_win", lambda *args: True),
    (channels_last, "can_fuse", lambda *args: False),  # a CPU lacks cuDNN's fused calls
]


def rehearse(graph: Graph, values: Sequence[Any], environment: Environment) -> Iterator[Tried]:
    """A CPU has no TF32, so the yardstick and the candidates do without it."""
    environment = structs.replace(environment, precision={"matmul": "ieee", "conv": "ieee"})
    with contextlib.ExitStack() as stack:
        for threshold in _THRESHOLDS:
            stack.enter_context(mock.patch.object(*threshold))
        proposals = {x.source: x for x in propose(graph, environment)}
    for proposal in proposals.values():
        region, inputs = extract(graph, proposal.site), [values[i] for i in proposal.site.inputs]
        found = fault(functools.partial(_gated, Interpreted(proposal.source), region, inputs))
        yield Tried(proposal.rule, " ".join(op_names(region, range(len(region.nodes)))), found)


def _shrunk(text: str) -> str:
    module = ast.parse(text)
    for statement in module.body:
        if isinstance(statement, ast.Assign):
            statement.value = _capped(statement.targets[0], statement.value)
    return ast.unparse(module)


def _capped(target: ast.expr, value: ast.expr) -> ast.expr:
    if isinstance(value, ast.Tuple | ast.List):
        targets = target.elts if isinstance(target, ast.Tuple) else [target] * len(value.elts)
        return type(value)(list(map(_capped, targets, value.elts)), ast.Load())
    if re.fullmatch(r"[\d *+]+", text := ast.unparse(value)):
        most = next(most for pattern, most in _MOST.items() if re.search(pattern, ast.unparse(target)))
        return ast.Constant(min(eval(text), most))
    return value


def graphs_of(ref: SpecRef) -> list[tuple[Graph, list[Any]]]:
    """Shrinks the SPEC's file. Each graph comes with the value of every node."""
    Path(ref.text).write_text(_shrunk(Path(ref.text).read_text()))
    if (largest := measure_size(ref).largest) > _MOST_BYTES:
        raise ValueError(f"it still has a tensor of {largest} bytes")
    spec, found = load_spec(structs.replace(ref, device="cpu"), seed=0), []

    def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        traced = trace(module, inputs)
        graph, origins = from_module(traced.module, weight_positions(traced, spec.model))

        def run(*args: Any) -> Any:
            interpreter = fx.Interpreter(traced.module, garbage_collect_values=False)
            result = interpreter.run(*args)
            found.append((graph, [interpreter.env[node] for node in origins]))
            return result

        return traced.bind(run)

    call = as_calls(spec.inputs)[0]
    with torch.no_grad():
        recurrent = bool(recurrent_layers(spec.model))
        compile_isolated(spec.model, backend, dynamic=False, recurrent=recurrent)(*call.args, **call.kwargs)
    return found


@torch.no_grad()
def _gated(replacement: LoadedReplacement, region: Graph, inputs: list[torch.Tensor]) -> str:
    """Eager stands in for Inductor."""

    def stitched(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        data, weights = split_inputs(region, tensors)
        return replacement.run(data, replacement.prepare(weights))

    return (
        RegionGate(region, [x.detach() for x in inputs], to_module(region), 0, None).judge(replacement, stitched).detail
    )
