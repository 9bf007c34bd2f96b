"""Doing what Dynamo does around a call's one graph, but without its work on the model.

Dynamo checks its guards, fetches the graph's inputs, calls the graph and builds the result. For a frozen model, the
guards on the model and the fetching of its weights can go. The other guards and the result's code stay Dynamo's own.
"""

import contextlib
import dis
import inspect
import logging
import re
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, fx
from torch._C._dynamo.guards import GlobalStateGuard
from torch._dynamo import bytecode_transformation, guards
from torch._dynamo.source import ShapeEnvSource, get_local_source_name
from torch._dynamo.symbolic_convert import InstructionTranslator

from kopt._torch.serving import dynamo, obstacles
from kopt._torch.serving.compiled_module import unusual_stance
from kopt._torch.serving.counters import Counters
from kopt._torch.serving.skipped_guards import NO_SKIPPING, is_skipped_guards

Scope = dict[str, Any]  # the frame's variables: `model`, `args` and `kwargs`

_ARGUMENT = re.compile(r"L\['(kw)?args'\]\[[^\]]*\]")
_log = logging.getLogger("kopt")
_dispatch_modes = torch._C._len_torch_dispatch_stack


class Input(NamedTuple):
    """`source` is Python that fetches it, and `argument` the part of that which names an argument of the call.

    It is `promised` if it is part of a frozen model, and `static` if the user has marked its address so.
    """

    source: str
    argument: str | None
    is_tensor: bool
    promised: bool
    static: bool
    written: bool
    varies: bool


class Frame:
    """Made inside a backend. Unless there is an `obstacle`, the graph is the whole call and fit for a CUDA graph.

    `inputs` describes the graph's, and `unread` the other tensors on whose sizes Dynamo's trace depends. Its guards
    on sizes, which `holds` leaves out, still hold if the sizes of all those tensors and the `numbers` are as before.
    If the call has `counters`, which differ each time, `holds` checks those guards too.
    """

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> None:
        self._output: Any = (output := InstructionTranslator.current_tx().output)
        self._guards: _Guards | None = None
        self._copied: _Guards | None = None
        self.obstacle: str | None = "it has a graph break"
        try:
            if dynamo.is_compiling_call() and not output.compile_subgraph_reason.graph_break:
                counters = Counters(module)
                self.obstacle = obstacles.in_python(output, counters) or obstacles.in_graph(module, inputs)
                self.counters = counters if counters.kinds else None
            if not self.obstacle:
                self._describe(module)
                self.device = next(x.device for x in inputs if isinstance(x, Tensor))
        except Exception as error:  # noqa: BLE001 - whatever it is, the ordinary path still works
            self.obstacle = f"it could not be examined ({type(error).__name__}: {error})"

    def watch(self, wanted: bool) -> None:
        """Once Dynamo is done, `holds` can be true, and `finish(args, kwargs, outputs)` builds the call's result."""
        if wanted:
            dynamo.watch_frame(self)
        else:
            self._output = None  # the trace holds the call's arguments

    def guarded(self) -> None:
        output, self._output = self._output, None
        with _or_through_dynamo():
            self._copied = self._copy_guards(output)

    def compiled(self, code: types.CodeType) -> None:
        self._code = code  # Dynamo deletes the globals that it reads once it is dropped
        with _or_through_dynamo():
            self.finish = types.FunctionType(_after_graph(code), self._globals, closure=(types.CellType(self.model),))
            self._guards = self._copied

    def holds(self, scope: Scope) -> bool:
        """Whether Dynamo would choose this graph, as long as the model and every size are as when it last did."""
        found = self._guards
        return bool(found and found.valid and not _dispatch_modes() and not unusual_stance() and found.check(scope))

    def reader(self, *groups: Sequence[Input]) -> Callable[[Scope], tuple[tuple[Any, ...], ...]]:
        """Fetches each group's values, in a scope that the frame `holds` for."""
        tuples = "".join("(" + "".join(f"{one.source}, " for one in group) + "), " for group in groups)
        return eval(f"lambda L: ({tuples})", guards._get_closure_vars() | {"G": self._globals})

    def _describe(self, module: fx.GraphModule) -> None:
        output = self._output
        self.model, self._globals = output.local_scope["model"], output.global_scope
        self._code = output.root_tx.f_code
        # An argument that the model holds too may have its guards under the model's name.
        shared = ({get_local_source_name(x) for x in _sources(guard)} for guard in output.guards)
        self._frozen = isinstance(getattr(self.model, "__self__", self.model), torch.nn.Module) and not any(
            "model" in roots and roots & {"args", "kwargs"} for roots in shared
        )
        nodes = module.graph.find_nodes(op="placeholder")
        self.inputs = [self._input(x._dynamo_source, x.meta["example_value"], x.meta.get("tensor_dict")) for x in nodes]
        fakes = {x.source: x.fake for x in output.tracked_fakes if _varies(x.fake)}
        fakes |= {x._dynamo_source: x.meta["example_value"] for x in nodes}
        found = [(self._input(source, fake, None), fake) for source, fake in fakes.items()]
        known = {one.source for one in self.inputs}
        self.unread = [one for one, _ in found if one.is_tensor and not one.promised and one.source not in known]
        # All the layers of a cache have one length.
        numbers = {str(x) if ".size()[" in one.source else one: one for one, x in found if not one.is_tensor}
        self.counted = self.counters.positions if self.counters else []
        read = [one for i, one in enumerate(self.inputs) if not one.is_tensor and i not in self.counted]
        self.numbers = [one for one in (read if self.counters else numbers.values()) if not one.promised]

    def _input(self, source: Any, fake: Any, marks: dict[str, Any] | None) -> Input:
        found = _ARGUMENT.search(source.name) if get_local_source_name(source) in ("args", "kwargs") else None
        argument = found[0] if found else None
        is_tensor, static = isinstance(fake, Tensor), bool(marks and marks.get("_dynamo_static_input_type"))
        written = is_tensor and bool(fake._version)
        return Input(source.name, argument, is_tensor, self._is_promised(source), static, written, _varies(fake))

    def _is_promised(self, source: Any) -> bool:
        """What a method or a hook closes over is no attribute of the model."""
        return self._frozen and get_local_source_name(source) == "model" and "cell_contents" not in source.name

    def _copy_guards(self, output: Any) -> "_Guards":
        """Those on symbolic sizes are slow, and whoever replays a graph has fixed every size."""
        written = {one.source for one in self.inputs if one.written}  # Dynamo guards that no argument is one of these
        kept = type(output.guards.inner)(
            guard
            for guard in output.guards
            if not is_skipped_guards(guard)
            and (self.counters or not isinstance(guard.originating_source, ShapeEnvSource))
            and (guard.name in written or not all(map(self._is_promised, _sources(guard))))
        )
        with (
            mock.patch.object(output.guards, "inner", kept),
            mock.patch.object(output, "skip_guards_check", True),
            torch._dynamo.config.patch(NO_SKIPPING),
        ):
            return _Guards(self._code, output)


class _Guards(guards.CheckFunctionManager):
    valid = True

    def __init__(self, code: types.CodeType, output: Any) -> None:
        super().__init__(code, output)
        self.check = self.guard_manager.root.check

    def invalidate(self, obj_str: str) -> None:
        """An object that is guarded by its id has died."""
        self.valid = False


@contextlib.contextmanager
def _or_through_dynamo() -> Iterator[None]:
    try:
        yield
    except Exception:  # noqa: BLE001 - whatever it is, the graph is still replayed
        _log.warning("A replayed call will go through all of Dynamo's guards.", exc_info=True)


def _sources(guard: Any) -> list[Any]:
    """A guard that two values are one object has a second source."""
    other = getattr(guard.create_fn, "keywords", {}).get("source_b")
    return [guard.originating_source, other] if other else [guard.originating_source]


def _varies(fake: Any) -> bool:
    """Dynamo guards the value of a symbolic number among its sizes, even where it has fixed that value."""
    return not isinstance(fake, Tensor) or any(
        isinstance(x, torch.SymInt) for x in (*fake.shape, *fake.stride(), fake.storage_offset())
    )


def _after_graph(code: types.CodeType) -> types.CodeType:
    """The part of Dynamo's code that follows the graph, as a function of `args`, `kwargs` and the graph's `outputs`."""

    def cut(instructions: list[Any], options: dict[str, Any]) -> None:
        start = [x.opname for x in instructions].index("RESUME") + 1
        end = _end_of_graph_call(instructions, start)
        before, after = (
            {x.argval for x in part if "_FAST" in x.opname} - {"args", "kwargs"}
            for part in (instructions[start:end], instructions[end:])
        )
        if before & after:
            raise LookupError(f"The result is built from {before & after}")
        instructions[start:end] = [bytecode_transformation.create_instruction("LOAD_FAST", argval="outputs")]
        flags = options["co_flags"] & ~(inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
        options.update(co_argcount=3, co_flags=flags, co_varnames=("args", "kwargs", "outputs", *sorted(after)))

    return bytecode_transformation.transform_code_object(code, cut)[0]


def _end_of_graph_call(instructions: Sequence[Any], start: int) -> int:
    depth, loaded = 0, False
    for position, one in enumerate(instructions[start:], start):
        if one.target or one.exn_tab_entry:
            break
        depth += dis.stack_effect(one.opcode, one.arg)
        loaded |= one.opname == "LOAD_GLOBAL" and one.argval.startswith("__compiled_fn")
        if loaded and one.opname == "CALL" and depth == 1:
            return position + 1
    raise LookupError("The graph is not called in straight code")


def same_global_state() -> Callable[[], bool]:
    """Checks that the gradient mode, autocast and the like are as they are now."""
    return GlobalStateGuard().check
