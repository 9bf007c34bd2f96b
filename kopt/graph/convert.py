"""From torch.fx graphs to the plain-data form in `ir`."""

import hashlib
import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from kopt._torch.serving.ops import OpOverload, schema_of, tree_leaves
from kopt._torch.serving.tensors import is_strided
from kopt._torch.serving.triton_launches import functional_launch
from kopt.graph.ir import RECURRENT, Arg, Atom, Const, Graph, Kind, Node, Ref, Tensor

Evaluate = Callable[[Any], Any]

aten = torch.ops.aten
_COPIES = (aten.clone.default, aten.detach.default, aten.alias.default)
_UNDECLARED_VIEWS = (aten._unsafe_view.default,)
_UNREPEATABLE = (torch.Tag.nondeterministic_seeded, torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)


def tensor_type(value: Any, evaluate: Evaluate | None = None) -> Tensor | None:
    """None for anything but a dense tensor whose shape is fixed, or given by `evaluate`."""
    if not is_strided(value):
        return None
    shape, stride = tuple(value.shape), value.stride()
    if evaluate:
        shape, stride = tuple(map(evaluate, shape)), tuple(map(evaluate, stride))
    elif not all(isinstance(n, int) for n in (*shape, *stride)):
        return None
    return Tensor(shape, stride, str(value.dtype).removeprefix("torch."), value.device.type)


def is_size(node: fx.Node) -> bool:
    """Whether it is arithmetic on symbolic sizes, or one of them."""
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool | int | float)


def allocate(tensor: Tensor, device: torch.device | str | None = None) -> torch.Tensor:
    dtype = getattr(torch, tensor.dtype)
    return torch.empty_strided(tensor.shape, tensor.stride, dtype=dtype, device=device or tensor.device)


def with_strides(tensor: torch.Tensor, strides: Sequence[Any]) -> torch.Tensor:
    """The tensor itself, or a copy if it has others. Inductor is free to fuse that copy away."""
    steps = zip(tensor.shape, strides, tensor.stride(), strict=True)
    if all(statically_known_true(size < 2) or statically_known_true(wanted == step) for size, wanted, step in steps):
        return tensor
    distinct = tensor[tuple(slice(None) if wanted else slice(1) for wanted in strides)]
    return distinct.new_empty_strided(distinct.shape, strides).copy_(distinct).expand(tensor.shape)


def from_module(
    module: fx.GraphModule, weights: Collection[int], evaluate: Evaluate | None = None
) -> tuple[Graph, list[fx.Node]]:
    """The graph, and the fx node behind each of its nodes. `weights` holds positions among the inputs.

    Copies that change nothing get no number, because torch versions differ in which of them they leave. Nor does
    arithmetic on symbolic sizes, where `evaluate` gives their values.
    """
    atoms: dict[fx.Node, Any] = {}
    nodes: list[Node] = []
    origins: list[fx.Node] = []
    written = {node.args[0] for node in module.graph.nodes if _writes(node)}
    for node in module.graph.nodes:
        tensor = tensor_type(node.meta.get("val"), evaluate)
        if node.op == "output":
            continue
        if node.target in _COPIES and tensor and _layout(node) == _layout(node.all_input_nodes[0]):
            atoms[node] = atoms[node.all_input_nodes[0]]
            continue
        atoms[node] = Ref(len(nodes))
        # An input that nothing reads, such as a slice's offset, may have a symbol that no dimension gives.
        if evaluate and is_size(node) and (node.users or node.op != "placeholder"):
            atoms[node] = _atom(evaluate(node.meta["val"]), atoms)
        if node.op == "placeholder":
            is_weight = len(nodes) in weights and node not in written and tensor is not None
            nodes.append(Node("input", "weight" if is_weight else "data", tensor))
        elif isinstance(atoms[node], Ref):
            nodes.append(_node(module, node, tensor, atoms, nodes, evaluate))
        else:
            continue
        origins.append(node)
    results = [atoms[x] for x in tree_leaves(module.graph.output_node().args[0]) if isinstance(x, fx.Node)]
    return Graph(tuple(nodes), tuple(x.node for x in results if isinstance(x, Ref))), origins


def _layout(node: fx.Node) -> list[str] | None:
    """As text, so that symbolic strides are equal at every size or at none."""
    if (tensor := tensor_type(node.meta.get("val"), str)) is None:
        return None
    return [str(step) for size, step in zip(tensor.shape, tensor.stride, strict=True) if str(size) not in ("0", "1")]


def _writes(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable


def _node(
    module: fx.GraphModule,
    node: fx.Node,
    tensor: Tensor | None,
    known: dict[fx.Node, Any],
    nodes: list[Node],
    evaluate: Evaluate | None,
) -> Node:
    target: Any = node.target
    if node.op == "get_attr":
        return Node("constant", "fixed", tensor, (_digest(operator.attrgetter(target)(module)),))
    if target is operator.getitem:
        source = nodes[known[node.all_input_nodes[0]].node]
        kind: Kind = source.kind if tensor and not source.is_input else "fixed"
        return Node("getitem", kind, tensor, tuple(_arg(arg, known) for arg in node.args))
    if target is functional_launch:
        from kopt.graph import own_kernels

        return own_kernels.read(node.kwargs, lambda value: _atom(value, known), nodes)
    if not isinstance(target, OpOverload):
        # A higher-order op's other arguments hold table indices, which differ from process to process.
        return Node(target.__name__, "fixed", tensor, tuple(known[x] for x in node.all_input_nodes))
    args, kwargs = _by_schema(node, known)
    made = Node(_op_name(node), "compute", tensor, args, kwargs)
    atoms = [atom for arg in (*args, *kwargs.values()) for atom in (arg if isinstance(arg, tuple) else (arg,))]
    results = tree_leaves(node.meta.get("val"))
    movable = (
        made.op.startswith("aten.")
        and not _writes(node)
        and not _unrepeatable(target, made)
        and not any(isinstance(atom, Const) and atom.kind == "opaque" for atom in atoms)
        and any(tensor_type(result, evaluate) for result in results)
        and all(tensor_type(result, evaluate) for result in results if isinstance(result, torch.Tensor))
    )
    kind = "pointwise" if torch.Tag.pointwise in target.tags else "compute"
    kind = "view" if target.is_view or target in _UNDECLARED_VIEWS else kind
    return Node(made.op, kind if movable else "fixed", tensor, args, kwargs)


def _op_name(node: fx.Node) -> str:
    target: Any = node.target
    # Newer torch versions reshape a linear layer's result so. One name keeps a bundle's graphs across an upgrade.
    if target is aten._unsafe_view.default and node.all_input_nodes[0].target is aten.addmm.default:
        return str(aten.view.default)
    stands_for = f"aten.{target.overloadpacket.__name__}.input"
    return stands_for if target.namespace == "kopt" and stands_for in RECURRENT else str(target)


def _unrepeatable(target: Any, node: Node) -> bool:
    if "scaled_dot_product" in node.op:  # tagged as random for the sake of its dropout
        return bool(node.kwargs.get("dropout_p"))
    if node.op == "aten.index.Tensor":  # tagged for the sake of boolean masks, whose results have no fixed shape
        return False
    return any(tag in target.tags for tag in _UNREPEATABLE)


def _by_schema(node: fx.Node, known: dict[fx.Node, Any]) -> tuple[tuple[Arg, ...], dict[str, Arg]]:
    """One spelling for a call, however its caller mixed positions, keywords and defaults."""
    args: list[Arg] = []
    kwargs: dict[str, Arg] = {}
    for position, formal in enumerate(schema_of(node.target).arguments):
        if position >= len(node.args) and formal.name not in node.kwargs:
            continue
        value = _arg(node.args[position] if position < len(node.args) else node.kwargs[formal.name], known)
        if not formal.has_default_value() and not formal.kwarg_only and not kwargs:
            args.append(value)
        elif not formal.has_default_value() or value != _arg(formal.default_value, known):
            kwargs[formal.name] = value
    return tuple(args), kwargs


def _arg(value: Any, known: dict[fx.Node, Any]) -> Arg:
    if isinstance(value, list | tuple):
        return tuple(_atom(item, known) for item in value)
    return _atom(value, known)


def _atom(value: Any, known: dict[fx.Node, Any]) -> Atom:
    if isinstance(value, fx.Node):
        return known[value]
    if isinstance(value, float) and not math.isfinite(value):
        return Const("float", repr(value))
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return Const("torch", str(value).removeprefix("torch."))
    if isinstance(value, torch.device):
        return Const("device", value.type)
    return Const("opaque", repr(value) if isinstance(value, complex) else type(value).__name__)


def _digest(constant: Any) -> Const:
    content = type(constant).__name__.encode()
    if isinstance(constant, fx.GraphModule):
        ops = [str(n.target) for n in constant.graph.nodes if isinstance(n.target, OpOverload)]
        content = " ".join(ops).encode()
    elif type(constant) is torch.Tensor and constant.layout == torch.strided:
        content = constant.detach().cpu().resolve_conj().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    return Const("opaque", hashlib.sha256(content).hexdigest()[:16])
