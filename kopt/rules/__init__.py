"""The built-in rules. They read the graph as plain data and write source text, so none imports torch."""

from collections.abc import Iterator, Sequence

from kopt.bundle.schema import Environment
from kopt.graph.regions import Cutter
from kopt.rules import algebra, attention, conv, cudnn, matmul, recurrent, reductions, split
from kopt.rules.proposal import Proposal, Rule

__all__ = ["RULES", "Proposal", "matches", "propose", "unbeaten"]

_FAMILIES = (algebra, attention, conv, cudnn, matmul, recurrent, reductions, split)
RULES: tuple[Rule, ...] = tuple(rule for family in _FAMILIES for rule in family.RULES)


def propose(cutter: Cutter, environment: Environment, faults: set[str] | None = None) -> Iterator[Proposal]:
    """Every rule's proposals for one graph, less those that another outdoes. Their sites may overlap."""
    return unbeaten(matches(cutter, environment, faults))


def matches(cutter: Cutter, environment: Environment, faults: set[str] | None = None) -> list[Proposal]:
    """With `faults`, a rule that raises proposes nothing for this graph, and a warning for the user goes there."""
    found: list[Proposal] = []
    for rule in RULES:
        try:
            found += list(rule(cutter, environment))
        except Exception as error:
            if faults is None:
                raise
            faults.add(
                f"The rule {rule.__module__} raised {type(error).__name__}: {str(error)[:200]}. The other rules still "
                "apply, but speed may be lost. This is a bug in kopt, so please report it."
            )
    return found


def unbeaten(found: Sequence[Proposal]) -> Iterator[Proposal]:
    outdone = {pair for proposal in found for pair in proposal.outdoes}
    return (proposal for proposal in found if not any((proposal.rule, i) in outdone for i in proposal.site.nodes))
