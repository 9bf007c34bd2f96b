"""Host work that compiled code can do without. The time saved pays for routing each call."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch._functorch._aot_autograd.runtime_wrappers import RuntimeWrapper

from kopt._torch.serving.tensors import storage_id

_written = contextvars.ContextVar[set[int] | None]("written", default=None)


def without_idle_wrapper() -> contextlib.AbstractContextManager[Any]:
    """Code made inside the block is called without AOTAutograd's wrapper, where that would have nothing to do.

    Dynamo guards the gradient mode. The code also answers `noting_writes`.
    """
    wrap = RuntimeWrapper.post_compile

    def post_compile(wrapper: Any, code: Any, config: Any, *, runtime_metadata: Any) -> Any:
        meta = runtime_metadata
        writes = [i for i, x in enumerate(meta.input_info) if x.mutates_data or x.mutates_metadata]
        mends_outputs = meta.num_outputs_aliased or meta.num_intermediate_bases or meta.dynamic_outputs or meta.tokens
        gradients = torch.is_grad_enabled() or wrapper.trace_joint or meta.grad_enabled_mutation is not None
        if writes or mends_outputs or gradients or wrapper.disable_amp or not getattr(code, "_boxed_call", False):
            wrapped = wrap(wrapper, code, config, runtime_metadata=meta)
            return _noting(wrapped, writes) if writes else wrapped
        return code

    return mock.patch.object(RuntimeWrapper, "post_compile", post_compile)


@contextlib.contextmanager
def noting_writes() -> Iterator[set[int]]:
    """The `storage_id` of each input that compiled code writes inside the block. Versions miss a Triton kernel's."""
    token = _written.set(written := set[int]())
    try:
        yield written
    finally:
        _written.reset(token)


def _noting(code: Callable[[list[Any]], Any], writes: Sequence[int]) -> Callable[[list[Any]], Any]:
    @functools.wraps(code)
    def run(args: list[Any]) -> Any:
        if (written := _written.get()) is not None:
            written.update(storage_id(args[position]) for position in writes)
        return code(args)

    return run


def trusting_last_inputs(count: int) -> contextlib.AbstractContextManager[Any]:
    """Code made inside the block does not assert the sizes and strides of these inputs, so its caller must."""
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen
    from torch._inductor.graph import SubgraphLowering
    from torch._inductor.virtualized import V

    usual = PythonWrapperCodegen.codegen_input_size_asserts

    def write_asserts(writer: Any) -> None:
        trusted = set(V.graph.graph_input_names[::-1][: 0 if isinstance(V.graph, SubgraphLowering) else count])
        others = {name: x for name, x in writer.get_graph_inputs().items() if name not in trusted}
        with mock.patch.object(writer, "get_graph_inputs", lambda: others):
            usual(writer)

    return mock.patch.object(PythonWrapperCodegen, "codegen_input_size_asserts", write_asserts)
