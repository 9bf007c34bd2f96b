"""Dynamo breaks the graph at `nn.LSTM`, `nn.GRU` and `nn.RNN`. This has it trace each as one op, which calls torch's.

Bundles hold fingerprints and node numbers of the result, so its ops and their order must not change.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx

_CELLS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_library = torch.library.Library("kopt", "FRAGMENT")


def _compute(cell: str, *args: Any) -> tuple[Tensor, ...]:
    return tuple(x.contiguous() for x in getattr(torch, cell)(*args))


def _shapes(x: Tensor, state: Any, *others: Any) -> tuple[Tensor, ...]:
    states, bidirectional = state if isinstance(state, list | tuple) else [state], others[-2]
    output = x.new_empty(*x.shape[:2], states[0].shape[2] * (1 + bidirectional))
    return output, *(x.new_empty(one.shape) for one in states)


def _define(cell: str) -> Any:
    """Under torch's own name, a trace would unroll the op into all of its steps."""
    signature = str(getattr(torch.ops.aten, cell).input._schema).partition("(")[2]
    _library.define(f"{cell}({signature}")
    _library.impl(cell, functools.partial(_compute, cell), "CompositeExplicitAutograd")
    torch.library.register_fake(f"kopt::{cell}", _shapes, lib=_library)
    return getattr(torch.ops.kopt, cell).default


# Each op, with the name of the one that it calls. Its input and output always have the time first.
RECURRENT_OPS = {_define(cell): f"aten.{cell}.input" for cell in _CELLS}


def recurrent_layers(model: object) -> list[torch.nn.RNNBase]:
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    return [module for module in modules if isinstance(module, torch.nn.RNNBase)]


def depends_on_values(module: fx.GraphModule) -> bool:
    """Whether Dynamo's graph has a size or a number that it would have broken at, but for `fullgraph`."""
    return any(node.meta.get("unbacked_bindings") for node in module.graph.nodes)


@contextlib.contextmanager
def tracing_recurrent_layers(model: object) -> Iterator[None]:
    """Around Dynamo's work on a frame. Gradients, autocast and packed sequences still break the graph."""
    from torch._dynamo.variables import ConstantVariable
    from torch._dynamo.variables.torch import TorchInGraphFunctionVariable

    for layer in recurrent_layers(model):  # as its call would: Dynamo cannot guard a weak reference to an old weight
        layer._update_flat_weights()
    known = TorchInGraphFunctionVariable._get_handlers()
    usual = known[torch.backends.cudnn.is_acceptable]

    def acceptable(variable: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        """`flatten_parameters` then returns at once. It changes no value, and reads addresses, which breaks a graph."""
        flattening = tx.f_code is torch.nn.RNNBase.flatten_parameters.__code__
        return ConstantVariable.create(False) if flattening else usual(variable, tx, *args, **kwargs)

    handlers = {getattr(torch, cell): _handler(op) for cell, op in zip(_CELLS, RECURRENT_OPS, strict=True)}
    handlers[torch.backends.cudnn.is_acceptable] = acceptable
    with torch._dynamo.config.patch(allow_rnn=True), mock.patch.dict(known, handlers):
        yield


def _handler(op: Any) -> Callable[..., Any]:
    from torch._dynamo.exc import unimplemented
    from torch._dynamo.variables import ConstantVariable, TupleVariable
    from torch._dynamo.variables.torch import TorchInGraphFunctionVariable

    def handle(_: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        def call(fn: Any, *given: Any) -> Any:
            return TorchInGraphFunctionVariable(fn).call_function(tx, list(given), {})

        def swapped(x: Any) -> Any:
            return call(torch.transpose, x, *map(ConstantVariable.create, (0, 1)))

        settings = [x.as_python_constant() for x in args[3:] if x.is_python_constant()]
        packed = len(settings) != 6
        if packed or torch.is_grad_enabled() or any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
            why = "kopt traces a recurrent layer only for inference on a padded sequence, without autocast."
            unimplemented(gb_type="Recurrent layer", context=str(op), explanation=why, hints=[])
        if not settings[-1]:
            return call(op, *args)
        output, *states = call(op, swapped(args[0]), *args[1:-1], ConstantVariable.create(False)).items
        return TupleVariable([swapped(output), *states])

    return handle
