"""The built-in rules. They read the graph as plain data and write source text, so none imports torch."""

from collections.abc import Iterator

from kopt.bundle.schema import Environment
from kopt.graph.regions import Cutter
from kopt.rules import algebra, attention, conv, cudnn, matmul, reductions, split
from kopt.rules.proposal import Proposal, Rule

__all__ = ["RULES", "Proposal", "propose"]

_FAMILIES = (algebra, attention, conv, cudnn, matmul, reductions, split)
RULES: tuple[Rule, ...] = tuple(rule for family in _FAMILIES for rule in family.RULES)


def propose(cutter: Cutter, environment: Environment) -> Iterator[Proposal]:
    """Every rule's proposals for one graph. Their sites may overlap."""
    for rule in RULES:
        yield from rule(cutter, environment)
