"""The built-in rules. They read the graph as plain data and write source text, so none imports torch."""

import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

from kopt.bundle.schema import Environment
from kopt.graph.regions import Cutter
from kopt.rules import algebra, attention, conv, cudnn, matmul, recurrent, reductions, split
from kopt.rules.proposal import Proposal, Rule

__all__ = ["RULES", "Proposal", "apply_rule", "matches", "propose", "unbeaten"]

_FAMILIES = (algebra, attention, conv, cudnn, matmul, recurrent, reductions, split)
RULES: tuple[Rule, ...] = tuple(rule for family in _FAMILIES for rule in family.RULES)


def propose(cutter: Cutter, environment: Environment, faults: set[str] | None = None) -> Iterator[Proposal]:
    """Every rule's proposals for one graph, less those that another outdoes. Their sites may overlap."""
    return unbeaten(matches(cutter, environment, faults))


def matches(cutter: Cutter, environment: Environment, faults: set[str] | None = None) -> list[Proposal]:
    return [proposal for rule in RULES for proposal in apply_rule(rule, cutter, environment, faults)]


def apply_rule(rule: Rule, cutter: Cutter, environment: Environment, faults: set[str] | None) -> list[Proposal]:
    """With `faults`, a rule that raises proposes nothing for this graph, and a warning for the user goes there."""
    try:
        return list(rule(cutter, environment))
    except Exception as error:
        # A host that is short of memory or files must not quietly get a slower bundle.
        if faults is None or isinstance(error, MemoryError | OSError):
            raise
        frame = traceback.extract_tb(error.__traceback__)[-1]
        faults.add(
            f"The rule {rule.__module__} raised {repr(error)[:200]} at {Path(frame.filename).name}:{frame.lineno}. "
            "It is left out for that graph, so speed may be lost. This is a bug in kopt, so please report it."
        )
        return []


def unbeaten(found: Sequence[Proposal]) -> Iterator[Proposal]:
    outdone = {pair for proposal in found for pair in proposal.outdoes}
    return (proposal for proposal in found if not any((proposal.rule, i) in outdone for i in proposal.site.nodes))
