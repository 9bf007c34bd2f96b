"""The built-in rules. They read the graph as plain data and write source text, so none imports torch."""

from collections.abc import Iterator

from kopt.bundle.schema import Environment
from kopt.graph.regions import Cutter
from kopt.rules import algebra, attention, conv, cudnn, matmul, recurrent, reductions, split
from kopt.rules.proposal import Proposal, Rule

__all__ = ["RULES", "Proposal", "propose"]

_FAMILIES = (algebra, attention, conv, cudnn, matmul, recurrent, reductions, split)
RULES: tuple[Rule, ...] = tuple(rule for family in _FAMILIES for rule in family.RULES)


def propose(cutter: Cutter, environment: Environment) -> Iterator[Proposal]:
    """Every rule's proposals for one graph, less those that another outdoes. Their sites may overlap."""
    found = [proposal for rule in RULES for proposal in rule(cutter, environment)]
    outdone = {pair for proposal in found for pair in proposal.outdoes}
    return (proposal for proposal in found if not any((proposal.rule, i) in outdone for i in proposal.site.nodes))
