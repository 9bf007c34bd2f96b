"""What Inductor generates, and which of the graph's nodes each launch evaluates.

Inductor's own answer, a buffer's `origins`, also names every node upstream of a view that the buffer reads, and all
that feeds the op for which a copy is made. So each loop body is tagged here as it is lowered, and a buffer is asked
which bodies it runs.
"""

import collections
import contextlib
import itertools
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch._inductor.config
from torch import fx

# The name in the handle that precedes any library call. Inductor gives some of those no handle of their own.
EXTERN = "extern"


@dataclass
class InductorOutput:
    """The Python module that Inductor wrote, and the steps behind each provenance handle in its comments.

    An op is lowered to one step or several. Each has a name of its own, and the `stack_trace` of its node.
    """

    module: types.ModuleType
    steps: dict[str, dict[str, str]]


@contextlib.contextmanager
def recording_output() -> Iterator[list[InductorOutput]]:
    """Collects what Inductor generates inside the block; the last entry is the graph that was asked for."""
    from torch._inductor.graph import GraphLowering

    outputs: list[InductorOutput] = []
    generate = GraphLowering.compile_to_module

    def record(lowering: GraphLowering) -> Any:
        module: Any = generate(lowering)
        outputs.append(InductorOutput(module, steps_so_far()))
        return module

    settings = {"trace.provenance_tracking_level": 1, "fx_graph_cache": False, "fx_graph_remote_cache": False}
    with (
        mock.patch.object(GraphLowering, "compile_to_module", record),
        torch._inductor.config.patch(settings),
        torch._functorch.config.patch(enable_autograd_cache=False),
        _exact_stack_traces(),
        _handles_for_all_library_calls(),
    ):
        yield outputs


def steps_so_far() -> dict[str, dict[str, str]]:
    from torch._inductor import debug

    found = debug._inductor_kernel_stack_trace.items()
    return {handle: dict(text.partition("\n")[::2] for text in texts) for handle, texts in found}


@contextlib.contextmanager
def _exact_stack_traces() -> Iterator[None]:
    """A buffer's stack traces become those of its steps, each after a line with the step's name."""
    from torch._inductor import ir
    from torch._inductor.virtualized import V

    create, inexact = ir.IRNode.__post_init__, ir.IRNode.get_stack_traces
    serials, listeners = itertools.count(), list[list[str]]()

    def announcing(step: str, body: Callable[..., Any]) -> Callable[..., Any]:
        def inner_fn(*args: Any, **kwargs: Any) -> Any:
            for listener in listeners:
                listener.append(step)
            return body(*args, **kwargs)

        return inner_fn

    def tag(made: Any) -> None:
        create(made)
        lowered = isinstance(made, ir.Loops | ir.ExternKernel | ir.TemplateBuffer)
        if lowered and isinstance(node := getattr(V.graph, "current_node", None), fx.Node):
            step = vars(made)["_kopt_step"] = f"{next(serials)}\n{_stack_trace(node)}"
            if isinstance(made, ir.Loops):
                vars(made)["inner_fn"] = announcing(step, made.inner_fn)

    def steps(buffer: Any) -> Any:
        if step := vars(buffer).get("_kopt_step"):
            return [step]
        if not isinstance(buffer, ir.ComputedBuffer):  # such as a template that was chosen after the lowering
            return [f"{next(serials)}\n{trace}" for trace in inexact(buffer)]
        listeners.append(heard := list[str]())
        try:
            V.KernelFormatterHandler.ir_to_string(buffer.data.inner_fn, *buffer.data.inner_fn_args())
        finally:
            listeners.pop()
        return list(dict.fromkeys(heard))

    with mock.patch.object(ir.IRNode, "__post_init__", tag), mock.patch.object(ir.IRNode, "get_stack_traces", steps):
        yield


def _stack_trace(node: fx.Node) -> str:
    """Its own. A node that one of Inductor's passes added may have none, and takes that of its nearest reader."""
    todo, seen = collections.deque([node]), {node}
    while todo:
        if trace := (node := todo.popleft()).meta.get("stack_trace"):
            return str(trace)
        todo += [user for user in node.users if user not in seen]
        seen.update(node.users)
    return ""


@contextlib.contextmanager
def _handles_for_all_library_calls() -> Iterator[None]:
    from torch._inductor import debug, ir
    from torch._inductor.scheduler import Scheduler
    from torch._inductor.virtualized import V

    generate = Scheduler.codegen_extern_call

    def with_handle(scheduler: Scheduler, call: Any) -> None:
        if isinstance(call.node, ir.ExternKernel):
            handle = debug.set_kernel_post_grad_provenance_tracing(call.node, EXTERN, is_extern=True)
            V.graph.wrapper_code.write_provenance_debug_handle(EXTERN, handle)
        generate(scheduler, call)

    with mock.patch.object(Scheduler, "codegen_extern_call", with_handle):
        yield
