"""Work on weights alone, which Inductor would redo on every call, done once in `prepare`.

A live model reads its weights on every call, so there only masks and tables that need no weight are left to gain on.
"""

from collections import defaultdict
from collections.abc import Iterator

from kopt.bundle.schema import Environment
from kopt.graph.fingerprint import fingerprint
from kopt.graph.ir import Graph, Node
from kopt.graph.printing import op_names, statement, variable
from kopt.graph.regions import Cutter, Site, extract
from kopt.rules import source
from kopt.rules.convolution import as_convolution
from kopt.rules.lasting import lasting_nodes
from kopt.rules.linear import LIBRARY_CALLS, as_linear
from kopt.rules.proposal import Proposal

# Inductor gives these a launch of their own. It computes other ops inside the kernel that reads them, at little cost.
_UNFUSED = {*LIBRARY_CALLS, "sum", "mean", "var", "var_mean", "amax", "amin", "cumsum", "sort", "_softmax", "norm"}
_UNFUSED |= {"_log_softmax", "linalg_vector_norm", "_weight_norm_interface", "native_layer_norm", "native_group_norm"}
# Rough costs, in bytes moved. They only choose which regions are measured.
_LAUNCH_BYTES, _FLOPS_A_BYTE = 4e6, 200
_LEAST_SHARE, _MOST_REGIONS = 0.003, 8


def propose(cutter: Cutter, environment: Environment) -> Iterator[Proposal]:
    graph, weight_only = cutter.graph, cutter.weight_only
    readers = [i for i, node in enumerate(graph.nodes) if i not in weight_only and node.kind not in ("data", "view")]
    places: dict[str, list[tuple[Site, int]]] = defaultdict(list)
    saved: dict[str, float] = defaultdict(float)
    for number in readers:
        if _operands(graph, weight_only, number) and (site := cutter.cut([number])):
            region, reader = extract(graph, site), len(site.inputs) + site.nodes.index(number)
            if cost := _saving(region, lasting_nodes(region, environment)):
                key = fingerprint(region)
                places[key].append((site, reader))
                saved[key] += cost
    whole = sum(saved.values()) + sum(_cost(graph, i) for i in readers)
    for key in sorted(saved, key=lambda key: -saved[key])[:_MOST_REGIONS]:
        for site, reader in places[key] if saved[key] >= _LEAST_SHARE * whole else ():
            text, summary = _write(extract(graph, site), reader, environment)
            yield Proposal("prepare_weights", site, text, summary, uses_triton=False, beats_floor=True)


def _operands(graph: Graph, among: set[int], reader: int) -> list[int]:
    """The computed values `among` these whose memory a node reads."""
    bases = (graph.base(i) for i in graph.nodes[reader].reads() if i in among)
    return [i for i in dict.fromkeys(bases) if not graph.nodes[i].is_input]


def _calls_library(node: Node) -> bool:
    return node.name in LIBRARY_CALLS or "scaled_dot_product" in node.name


def _saving(region: Graph, lasting: set[int]) -> float:
    launches = {i for i in lasting if region.nodes[i].name in _UNFUSED}
    for reader, node in enumerate(region.nodes):
        launches.update(_operands(region, lasting, reader) if reader not in lasting and _calls_library(node) else ())
    return sum(_LAUNCH_BYTES + _cost(region, i) for i in launches)


def _cost(graph: Graph, number: int) -> float:
    """Half of the bytes that a node touches, since about half are fused away, or else its products."""
    touched = (graph.nodes[i].tensor for i in (number, *graph.nodes[number].reads()))
    moved = sum(tensor.nbytes for tensor in touched if tensor) / 2
    if linear := as_linear(graph, number):
        return max(moved, 2 * graph.tensor(number).numel * linear.sizes(graph)[3] / _FLOPS_A_BYTE)
    conv = as_convolution(graph, number)
    return max(moved, conv.flops(graph) / _FLOPS_A_BYTE) if conv else moved


def _write(region: Graph, reader: int, environment: Environment) -> tuple[str, str]:
    """Views are made in `run`, so that a broadcast operand is kept small and a library sees the same strides."""
    lasting, conv = lasting_nodes(region, environment), as_convolution(region, reader)
    repeated = {i for i, node in enumerate(region.nodes) if not node.is_input and i not in lasting}
    views, kept = set(), {}
    for i in (read for user in sorted(repeated) for read in region.nodes[user].reads() if read in lasting):
        while region.nodes[i].kind == "view":
            views.add(i)
            i = next(region.nodes[i].reads())
        kept[i] = variable(region, i)
    prepare = source.replay(region, list(kept))
    if conv and conv.rank == 2 and conv.groups == 1 and conv.weight in kept and not views:
        # Inductor runs these channels-last, and would copy a weight in any other layout on every call.
        prepare.append(f"{kept[conv.weight]} = {kept[conv.weight]}.contiguous(memory_format=torch.channels_last)")
    run = [statement(region, i) for i in sorted(views | repeated)]
    run.append(f"return {', '.join(variable(region, i) for i in region.outputs)}")
    work = ", ".join(dict.fromkeys(op_names(region, sorted(lasting))))
    summary = f"{work}{' on weights' * environment.frozen} done once, before the {region.nodes[reader].name}"
    return source.module(f"{summary}.", source.entry_points(region, prepare, list(kept.values()), run)), summary
