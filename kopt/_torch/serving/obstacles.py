"""What keeps a graph of Dynamo's from being replayed. Whatever is not known to be safe counts."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo import guards
from torch._dynamo.source import get_local_source_name, is_from_global_source
from torch._dynamo.variables import ConstDictVariable, UserDefinedObjectVariable
from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._device import DeviceContext

from kopt._torch.serving.counters import Counters
from kopt._torch.serving.ops import tree_leaves
from kopt._torch.serving.tensors import storage_id

_LIBRARIES = ("aten", "prims", "kopt")
_HIGHER_ORDER = ("triton_kernel_wrapper_mutation", "flex_attention")


def in_python(output: Any, counters: Counters) -> str | None:
    """From Dynamo's record of the frame that it is compiling."""
    effects = output.side_effects
    for changed in effects._get_modified_vars():
        is_new = isinstance(changed.mutation_type, AttributeMutationNew | ValueMutationNew)
        stores = effects.store_attr_mutations.get(changed)
        is_same = is_new or _is_put_back(changed, stores, output.global_scope) or _is_restated(changed, output)
        if not (is_same or counters.accept(changed, stores)):
            return f"it changes a Python object, {changed.source.name}"
    for seen in effects.id_to_variable.values():
        is_alike = type(seen) is UserDefinedObjectVariable and type(seen.value) in counters.kinds
        if is_alike and seen.source and get_local_source_name(seen.source) == "model":
            return f"it counts in an argument, which may be the model's {seen.source.name}"
    if output.random_calls or output.pregraph_bytecode:
        return "it runs Python before its graph, as to draw a random number"
    if any(type(mode) is not DeviceContext for mode in output.torch_function_mode_stack):
        return "a torch function mode is active"
    return None


def _is_put_back(changed: Any, stores: dict[str, Any] | None, scope: dict[str, Any]) -> bool:
    """Whether a global object's attributes end as they began, as transformers' context variables do."""
    if not (stores and type(changed) is UserDefinedObjectVariable and is_from_global_source(changed.source)):
        return False
    for name, stored in stores.items():
        if stored.source is not None and is_from_global_source(stored.source):
            value = eval(stored.source.name, {"G": scope})
        elif stored.is_python_constant():
            value = stored.as_python_constant()
        else:
            return False
        if getattr(changed.value, name, stores) is not value:
            return False
    return True


def _is_restated(changed: Any, output: Any) -> bool:
    """Whether a dict in an argument is only given constants that it holds, as Whisper's cache is in every step.

    The call must have read them first, since only then does Dynamo guard that a later call's dict holds them too.
    """
    source: Any = changed.source
    if type(changed) is not ConstDictVariable or get_local_source_name(source) not in ("args", "kwargs"):
        return False
    scope = guards._get_closure_vars() | {"L": output.local_scope}
    guarded = {guard.originating_source for guard in output.guards if guard.create_fn_name() == "CONSTANT_MATCH"}

    def is_same(old: Any, new: Any) -> bool:
        is_known = old is not None and old.source in guarded and new.is_python_constant()
        return is_known and eval(old.source.name, scope) is new.as_python_constant()

    pairs = [(changed.original_items.get(key.vt), new) for key, new in changed.items.items()]
    keeps_keys = type(eval(source.name, scope)) is dict and not changed.should_reconstruct_all
    return keeps_keys and all(is_same(*pair) for pair in pairs if changed.is_new_item(*pair))


def in_graph(module: fx.GraphModule, inputs: Sequence[Any]) -> str | None:
    """A CUDA graph holds only kernels, with the sizes and addresses that they had."""
    if not all(type(x) in (Tensor, torch.nn.Parameter, int, torch.SymInt) for x in inputs):
        return "its graph takes a value that is neither a plain tensor nor an integer"
    nodes = [node for part in module.modules() if isinstance(part, fx.GraphModule) for node in part.graph.nodes]
    if unknown := next((node.target for node in nodes if not _is_known(node.target)), None):
        return f"its graph holds {unknown}"
    if any(node.op == "call_module" or (node.op == "get_attr" and _holds_tensor(node)) for node in nodes):
        return "its graph holds a tensor that is none of its inputs"
    values = _values(nodes)
    tensors = [x for x in values if isinstance(x, Tensor)]
    if len({x.device for x in tensors}) != 1:
        return "its tensors are not all on one device"
    if free_unbacked_symbols([x for x in values if isinstance(x, Tensor | torch.SymInt | torch.SymFloat)]):
        return "its graph reads values on the host"
    given = [x for x in _values(module.graph.find_nodes(op="placeholder")) if isinstance(x, Tensor)]
    made = [x for x in _values(module.graph.output_node().all_input_nodes) if isinstance(x, Tensor)]
    if not given or not all(map(_is_plain, (*given, *made))):
        return "its graph takes no tensor, or has one that is sparse, lazily conjugated or a subclass"
    if any(x.requires_grad for x in (*made, *(given if torch.is_grad_enabled() else ()))):
        return "gradients are on"
    if set(map(storage_id, given)) & set(map(storage_id, made)):
        return "it returns a view of an input or a weight"
    return None


def _is_known(target: Any) -> bool:
    """A custom op may do anything on the host, and `as_strided` may read past what is copied of an input."""
    if isinstance(target, torch._ops.HigherOrderOperator):
        return target.name() in _HIGHER_ORDER
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket | torch._library.custom_ops.CustomOpDef):
        return str(target).partition(".")[0] in _LIBRARIES and "as_strided" not in str(target)
    return "as_strided" not in (target if isinstance(target, str) else getattr(target, "__name__", ""))


def _holds_tensor(node: fx.Node) -> bool:
    return not isinstance(operator.attrgetter(str(node.target))(node.graph.owning_module), fx.GraphModule)


def _is_plain(fake: Tensor) -> bool:
    is_dense = type(fake) is torch._subclasses.FakeTensor and fake.layout == torch.strided and not fake.is_nested
    return is_dense and not (fake.is_conj() or fake.is_neg() or fake.is_quantized)


def _values(nodes: Sequence[fx.Node]) -> list[Any]:
    return tree_leaves([node.meta.get("example_value") for node in nodes])
