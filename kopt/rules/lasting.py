"""Which values are computed once, and not on every call."""

from kopt.bundle.schema import Environment
from kopt.graph.ir import Graph


def lasting_nodes(graph: Graph, environment: Environment) -> set[int]:
    """What `prepare` can keep. That depends on no data and, unless the model is frozen, on no weight."""
    weight_only = graph.weight_only()
    if environment.frozen:
        return weight_only
    found: set[int] = set()
    for i in sorted(weight_only):
        if not graph.nodes[i].is_input and found.issuperset(graph.nodes[i].reads()):
            found.add(i)
    return found
