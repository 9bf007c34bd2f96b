"""The built-in rules. They read the graph as plain data and write source text, so none imports torch."""

from collections.abc import Iterator, Sequence

from kopt.bundle.schema import Environment
from kopt.graph.regions import Cutter
from kopt.rules import algebra, attention, conv, cudnn, matmul, recurrent, reductions, split
from kopt.rules.proposal import Proposal, Rule

__all__ = ["RULES", "Proposal", "matches", "propose", "unbeaten"]

_FAMILIES = (algebra, attention, conv, cudnn, matmul, recurrent, reductions, split)
RULES: tuple[Rule, ...] = tuple(rule for family in _FAMILIES for rule in family.RULES)


def propose(cutter: Cutter, environment: Environment) -> Iterator[Proposal]:
    """Every rule's proposals for one graph, less those that another outdoes. Their sites may overlap."""
    return unbeaten(matches(cutter, environment))


def matches(cutter: Cutter, environment: Environment) -> list[Proposal]:
    return [proposal for rule in RULES for proposal in rule(cutter, environment)]


def unbeaten(found: Sequence[Proposal]) -> Iterator[Proposal]:
    outdone = {pair for proposal in found for pair in proposal.outdoes}
    return (proposal for proposal in found if not any((proposal.rule, i) in outdone for i in proposal.site.nodes))
