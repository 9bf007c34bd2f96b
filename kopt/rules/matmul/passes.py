"""Whether an epilogue spares the model a pass over memory, and whether that is worth leaving cuBLAS for."""

from collections.abc import Sequence

from kopt.graph.blocks import is_heavy
from kopt.rules.hardware import HOPPER_BYTES
from kopt.rules.matching import RuleGraph

# Inductor starts its kernel for these with the pointwise ops before them, which then cost no pass of their own.
_ABSORBING = ("native_layer_norm", "native_group_norm", "_fused_rms_norm", "_softmax", "_log_softmax", "mean", "sum")
_HOPPER_FLOPS = 6.5e8  # in a microsecond, for a large 16-bit product
_LEAST_SAVING = 0.07  # of the product's time, which is about what a Triton product may lose to cuBLAS


def absorbed(graph: RuleGraph, number: int) -> bool:
    """Whether a reduction's kernel would compute this node anyway."""
    return any(
        graph.nodes[user].name in _ABSORBING
        or (
            (graph.nodes[user].kind == "view" or graph.nodes[user].name in ("_to_copy", "pow"))
            and absorbed(graph, user)
        )
        for user in graph.users[number]
    )


def ends(graph: RuleGraph, number: int) -> bool:
    """Whether only library calls read this node, so that the pass that makes it does nothing else."""
    users = ((user, graph.nodes[user]) for user in graph.users[number])
    return all(ends(graph, user) if node.kind == "view" else is_heavy(node) for user, node in users)


def repays(widths: Sequence[int], moved: int, k: int) -> bool:
    """For 16-bit products of these widths, and a pass that reads and writes `moved` values for each row.

    A library call is left alone when it is near its floor. A large product is still that near with its pass, so a
    draft must say that it saves one.
    """
    return 2 * moved / HOPPER_BYTES >= _LEAST_SAVING * 2 * k * sum(widths) / _HOPPER_FLOPS
