"""Work on weights alone, which Inductor would redo on every call, done once in `prepare`.

A live model reads its weights on every call, so there only masks and tables that need no weight are left to gain on.
"""

from collections import defaultdict
from collections.abc import Iterator

from kopt.graph.fingerprint import fingerprint
from kopt.graph.ir import Node
from kopt.rules.convolution import as_convolution
from kopt.rules.draft import Draft
from kopt.rules.linear import LIBRARY_CALLS, as_linear
from kopt.rules.matching import Region, RuleGraph

# Inductor gives these a launch of their own. It computes other ops inside the kernel that reads them, at little cost.
_UNFUSED = {*LIBRARY_CALLS, "sum", "mean", "var", "var_mean", "amax", "amin", "cumsum", "sort", "_softmax", "norm"}
_UNFUSED |= {"_log_softmax", "linalg_vector_norm", "_weight_norm_interface", "native_layer_norm", "native_group_norm"}
# Rough costs, in bytes moved. They only choose which regions are measured.
_LAUNCH_BYTES, _FLOPS_A_BYTE = 4e6, 200
_LEAST_SHARE, _MOST_REGIONS = 0.003, 8


def prepare_weights(graph: RuleGraph) -> Iterator[Draft]:
    graph = graph.keeping_tables
    readers = [i for i in graph.of_data() if graph.nodes[i].kind not in ("data", "view")]
    places: dict[str, list[tuple[Region, int]]] = defaultdict(list)
    saved: dict[str, float] = defaultdict(float)
    for number in readers:
        region = graph.region([number]) if _operands(graph, graph.weight_only, number) else None
        if region and (cost := _saving(region)):
            key = fingerprint(region.graph)
            places[key].append((region, region.inner(number)))
            saved[key] += cost
    whole = sum(saved.values()) + sum(_cost(graph, i) for i in readers)
    for key in sorted(saved, key=lambda key: -saved[key])[:_MOST_REGIONS]:
        if saved[key] >= _LEAST_SHARE * whole:
            yield from (_draft(region, reader) for region, reader in places[key])


def _operands(graph: RuleGraph, among: set[int], reader: int) -> list[int]:
    """The computed values `among` these whose memory a node reads."""
    bases = (graph.base(i) for i in graph.nodes[reader].reads() if i in among)
    return [i for i in dict.fromkeys(bases) if not graph.nodes[i].is_input]


def _calls_library(node: Node) -> bool:
    return node.name in LIBRARY_CALLS or "scaled_dot_product" in node.name


def _saving(region: Region) -> float:
    once = region.computed_once
    launches = {i for i in once if region.nodes[i].name in _UNFUSED}
    for reader, node in enumerate(region.nodes):
        launches.update(_operands(region, once, reader) if reader not in once and _calls_library(node) else ())
    return sum(_LAUNCH_BYTES + _cost(region, i) for i in launches)


def _cost(graph: RuleGraph, number: int) -> float:
    """Half of the bytes that a node touches, since about half are fused away, or else its products."""
    touched = (graph.nodes[i].tensor for i in (number, *graph.nodes[number].reads()))
    moved = sum(tensor.nbytes for tensor in touched if tensor) / 2
    if linear := as_linear(graph, number):
        return max(moved, 2 * graph.tensor(number).numel * linear.sizes(graph)[3] / _FLOPS_A_BYTE)
    conv = as_convolution(graph, number)
    return max(moved, conv.flops(graph) / _FLOPS_A_BYTE) if conv else moved


def _draft(region: Region, reader: int) -> Draft:
    """Views are made in `run`, so that a broadcast operand is kept small and a library sees the same strides."""
    once, conv = region.computed_once, as_convolution(region, reader)
    repeated = {i for i, node in enumerate(region.nodes) if not node.is_input and i not in once}
    views, kept = set(), {}
    for i in (read for user in sorted(repeated) for read in region.nodes[user].reads() if read in once):
        while region.nodes[i].kind == "view":
            views.add(i)
            i = region.operand(i)
        kept[i] = region.variable(i)
    work = ", ".join(dict.fromkeys(region.op_names(sorted(once))))
    summary = f"{work}{' on weights' * region.environment.frozen} done once, before the {region.nodes[reader].name}"
    draft = Draft(region, summary, beats_floor=True, prepare=[region.replay(kept)], prepared=list(kept.values()))
    if conv and conv.rank == 2 and conv.groups == 1 and conv.weight in kept and not views:
        # Inductor runs these channels-last, and would copy a weight in any other layout on every call.
        draft.keep(kept[conv.weight], f"{kept[conv.weight]}.contiguous(memory_format=torch.channels_last)")
    draft.run += [region.computing(views | repeated), f"return {region.variables(region.outputs)}"]
    return draft
