"""Fingerprints of graphs and regions. Bundles store them, so this hash is part of the format and must not change."""

import hashlib
import json

from kopt.graph.ir import Arg, Const, Graph, Node, Ref


def fingerprint(graph: Graph) -> str:
    """Covers ops, constants, shapes, strides, dtypes, devices and which inputs are weights; not names."""
    text = json.dumps([[_node(node) for node in graph.nodes], graph.outputs], separators=(",", ":"), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _node(node: Node) -> list[object]:
    layout = None
    if tensor := node.tensor:
        # The stride of a dimension of size 1 addresses nothing, and torch versions disagree on it.
        stride = [step if size > 1 else 0 for size, step in zip(tensor.shape, tensor.stride, strict=True)]
        layout = [tensor.shape, stride, tensor.dtype, tensor.device]
    kwargs = {name: _arg(value) for name, value in node.kwargs.items()}
    return [node.kind if node.is_input else node.op, layout, _arg_list(node.args), kwargs]


def _arg_list(args: tuple[Arg, ...]) -> list[object]:
    return [_arg(arg) for arg in args]


def _arg(arg: Arg) -> object:
    if isinstance(arg, Ref):
        return {"ref": arg.node}
    if isinstance(arg, Const):
        return {arg.kind: arg.value}
    return _arg_list(arg) if isinstance(arg, tuple) else arg
