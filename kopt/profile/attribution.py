"""Which of a graph's ops each launch belongs to. Imports no torch."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from kopt.graph.ir import Graph


def is_library(name: str, kind: str) -> bool:
    """Whether a launch is a library call, or one of Inductor's templates that stands in for one."""
    return kind == "vendor" or name.startswith("triton_tem_")


def does_work(graph: Graph, number: int) -> bool:
    node = graph.nodes[number]
    return not node.is_input and node.kind != "view" and node.op not in ("getitem", "constant")


def maker(graph: Graph, number: int) -> int:
    """The op or input that made a value's memory."""
    number = graph.base(number)
    return maker(graph, next(graph.nodes[number].reads())) if graph.nodes[number].op == "getitem" else number


def attribute(
    graph: Graph, steps: Sequence[Mapping[str, int]], library: Sequence[bool]
) -> tuple[list[tuple[int, ...]], tuple[int, ...]]:
    """Each launch's ops, and the ops whose results are never written to memory.

    `steps` holds, for each launch, the node behind each step that it evaluates. A step in several is recomputed.
    """
    readers = _readers(graph)
    evaluated = [_ops(graph, launch.values()) for launch in steps]
    held = {op for ops, called in zip(evaluated, library, strict=True) if called for op in ops}
    counts, seen, owners = Counter(step for launch in steps for step in launch), set[str](), []
    for launch, ops, called in zip(steps, evaluated, library, strict=True):
        if not called:
            own = _ops(graph, (node for step, node in launch.items() if counts[step] == 1))
            first = {node for step, node in launch.items() if step not in seen} & ops
            # What a kernel does for a library call, such as a bias or a change of layout, counts only if it is all.
            ops = own - held
            ops = ops | _activations(graph, first - held, ops) if ops else own or first or ops
        seen.update(launch)
        owners.append(ops)
    _adopt(graph, owners, readers, set().union(*evaluated))
    _fill_gaps(owners)
    fused = [ops - held for ops, called in zip(evaluated, library, strict=True) if not called]
    return [tuple(sorted(ops)) for ops in owners], _inlined(graph, fused, readers)


def _ops(graph: Graph, nodes: Iterable[int]) -> set[int]:
    """A view stands for the op behind it only where nothing else is named, as for a copy or a pattern's result."""
    nodes = list(nodes)
    named = {i for i in nodes if does_work(graph, i)} or {maker(graph, i) for i in nodes}
    return {i for i in named if does_work(graph, i)}


def _readers(graph: Graph) -> dict[int, set[int]]:
    """The ops that read each op's result, through any views."""
    readers = defaultdict(set)
    for i, node in enumerate(graph.nodes):
        for read in node.reads() if does_work(graph, i) else ():
            readers[maker(graph, read)].add(i)
    return readers


def _activations(graph: Graph, recomputed: set[int], own: set[int]) -> set[int]:
    """Those that belong to the first kernel that computes them, as a residual sum does.

    The rest make masks, positions and tables. They cost little, and would make the first layer unlike the others.
    """
    size = max((tensor.numel for i in own if (tensor := graph.nodes[i].tensor)), default=0)
    made = ((i, graph.nodes[i].tensor) for i in recomputed)
    return {i for i, tensor in made if tensor and "float" in tensor.dtype and tensor.numel >= size}


def _adopt(graph: Graph, owners: list[set[int]], readers: Mapping[int, set[int]], named: set[int]) -> None:
    """Inductor labels a pattern that it rewrites with its last op. The others go where all their readers are."""
    home = {op: ops for ops in reversed(owners) for op in ops}
    skipped = named | graph.weight_only()
    for i in sorted(readers.keys() - skipped, reverse=True):
        first, *others = (home.get(reader) for reader in readers[i])
        if (
            does_work(graph, i)
            and "empty" not in graph.nodes[i].name
            and first
            and all(other is first for other in others)
        ):
            first.add(i)
            home[i] = first


def _fill_gaps(owners: list[set[int]]) -> None:
    """A launch with no label copies something for the next launch, or at the end for the graph's outputs."""
    nearest = next((ops for ops in reversed(owners) if ops), set())
    for i in reversed(range(len(owners))):
        nearest = owners[i] = owners[i] or nearest


def _inlined(graph: Graph, kernels: Sequence[set[int]], readers: Mapping[int, set[int]]) -> tuple[int, ...]:
    """The ops that are evaluated in a kernel with each of their readers."""
    beside = defaultdict[int, set[int]](set)
    for ops in kernels:
        for op in ops:
            for read in graph.nodes[op].reads():
                if (source := maker(graph, read)) in ops:
                    beside[source].add(op)
    returned = {maker(graph, i) for i in graph.outputs}
    return tuple(sorted(op for op, found in beside.items() if op not in returned and found == readers[op]))
