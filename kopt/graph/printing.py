"""Graphs as Python source, for rules that reuse part of a region and for readers."""

from collections.abc import Iterable, Sequence

from kopt.graph.ir import LAUNCH, WRITE, Arg, Const, Graph, Node, Ref, Tensor
from kopt.graph.launch import OwnLaunch, buffer_of, definitions, own_launch


def variable(graph: Graph, number: int) -> str:
    return {"data": "x", "weight": "w"}.get(graph.nodes[number].kind, "t") + str(number)


def literal(graph: Graph, arg: Arg) -> str:
    if isinstance(arg, Ref):
        return variable(graph, arg.node)
    if isinstance(arg, tuple):
        return "[" + ", ".join(literal(graph, atom) for atom in arg) + "]"
    if isinstance(arg, Const):
        forms = {"torch": "torch.{}", "float": 'float("{}")', "device": '"{}"', "opaque": "...", "triton": "tl.{}"}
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
    head = definitions(own_launch(graph.nodes[i]) for i in graph.launches) or "import torch"
    signature = f"def run({', '.join(variable(graph, i) for i in graph.inputs)}):"
    return f"{head}\n\n\n" + "\n    ".join([signature, *body_of(graph)]) + "\n"


def body_of(graph: Graph, tuned: Sequence[str] = (), grid: str = "") -> list[str]:
    """The lines of that `run`. One launch may take some settings from variables, and a `grid` that follows them."""
    lines, written = [], graph.written
    for i, node in enumerate(graph.nodes):
        note = describe(node.tensor) if node.tensor else "several tensors"
        if node.is_input:
            lines.append(f"# {variable(graph, i)}: {node.kind}, {note}{', written in place' * (i in written)}")
        elif node.op == WRITE:
            lines.append(f"{literal(graph, node.args[0])}.copy_({literal(graph, node.args[1])})")
        elif node.op == LAUNCH:
            lines += _launch(graph, i, own_launch(node), tuned, grid)
        elif node.op == "getitem" and (source := next(node.reads())) in graph.launches:
            lines.append(f"{variable(graph, i)} = {variable(graph, source)}_{node.args[1]}  # {note}")
        else:
            lines.append(f"{statement(graph, i)}  # {note}")
    return [*lines, f"return {', '.join(variable(graph, i) for i in graph.results)}".rstrip()]


def _launch(graph: Graph, number: int, launch: OwnLaunch, tuned: Sequence[str], grid: str) -> list[str]:
    """With its first config. In the graph a launch writes to copies, which a buffer of its own can do without."""
    lines, users, reads = [], graph.users(), list(graph.nodes[number].reads())
    arguments = {name: variable(graph, read) for name, read in zip(launch.tensors, reads, strict=True)}
    for name, read in zip(launch.tensors, reads, strict=True):
        if name in launch.written:
            value, tensor = arguments[name], graph.tensor(read)
            if not buffer_of(graph, users, read) or reads.count(read) > 1:
                value = f"{value}.new_empty_strided({tensor.shape}, {tensor.stride}).copy_({value})"
            arguments[name] = f"{variable(graph, number)}_{name}"
            lines.append(f"{arguments[name]} = {value}")
    arguments |= {name: literal(graph, value) for name, value in launch.settings.items()} | {x: x for x in tuned}
    lines.append(f"{launch.name}[{grid or launch.configs[0].grid}](")
    return [*lines, *(f"    {name}={value}," for name, value in arguments.items()), ")"]


def op_names(graph: Graph, numbers: Iterable[int]) -> tuple[str, ...]:
    """The ops that do work, by short name, in order. A launch goes by its kernel's."""
    nodes = (graph.nodes[i] for i in numbers)
    return tuple(_name(node) for node in nodes if not node.is_input and node.kind != "view" and node.op != "getitem")


def _name(node: Node) -> str:
    return own_launch(node).name if node.op == LAUNCH else node.name
