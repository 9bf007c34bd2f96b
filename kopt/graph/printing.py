"""Graphs as Python source, for rules that reuse part of a region and for readers."""

from collections.abc import Iterable

from kopt.graph.ir import Arg, Const, Graph, Ref, Tensor


def variable(graph: Graph, number: int) -> str:
    return {"data": "x", "weight": "w"}.get(graph.nodes[number].kind, "t") + str(number)


def literal(graph: Graph, arg: Arg) -> str:
    if isinstance(arg, Ref):
        return variable(graph, arg.node)
    if isinstance(arg, tuple):
        return "[" + ", ".join(literal(graph, atom) for atom in arg) + "]"
    if isinstance(arg, Const):
        forms = {"torch": "torch.{}", "float": 'float("{}")', "device": '"{}"', "opaque": "..."}
        return forms[arg.kind].format(arg.value)
    return repr(arg)


def statement(graph: Graph, number: int) -> str:
    """One node as an assignment, such as `t3 = torch.ops.aten.t.default(w1)`."""
    node = graph.nodes[number]
    args = [literal(graph, arg) for arg in node.args]
    args += [f"{name}={literal(graph, value)}" for name, value in node.kwargs.items()]
    call = f"{args[0]}[{args[1]}]" if node.op == "getitem" else f"torch.ops.{node.op}({', '.join(args)})"
    return f"{variable(graph, number)} = {call}"


def describe(tensor: Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)} stride {list(tensor.stride)}"


def as_replacement(graph: Graph) -> str:
    """A replacement that runs the region's own ops: the starting point for writing a faster one."""
    lines = ["import torch", "", "", f"def run({', '.join(variable(graph, i) for i in graph.inputs)}):"]
    for i, node in enumerate(graph.nodes):
        note = describe(node.tensor) if node.tensor else "several tensors"
        if node.is_input:
            lines.append(f"    # {variable(graph, i)}: {node.kind}, {note}")
        else:
            lines.append(f"    {statement(graph, i)}  # {note}")
    lines.append(f"    return {', '.join(variable(graph, i) for i in graph.outputs)}")
    return "\n".join(lines) + "\n"


def op_names(graph: Graph, numbers: Iterable[int]) -> tuple[str, ...]:
    """The ops that do work, by short name, in order."""
    nodes = (graph.nodes[i] for i in numbers)
    return tuple(node.name for node in nodes if not node.is_input and node.kind != "view" and node.op != "getitem")
