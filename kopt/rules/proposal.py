"""What a rule is given, and what it gives back."""

from collections.abc import Callable, Iterator

from msgspec import Struct

from kopt.bundle.schema import Environment
from kopt.graph.regions import Cutter, Site


class Proposal(Struct, frozen=True):
    """A candidate for one site. `source` depends on the region alone, so that equal regions are gated once."""

    rule: str
    site: Site
    source: str
    summary: str
    uses_triton: bool
    # An algebraic rewrite does less work than the region states, so it is worth trying on a region at its floor.
    beats_floor: bool = False
    # Nodes that it does so much better that a plainer proposal for them is not worth a trial, with that one's rule.
    outdoes: frozenset[tuple[str, int]] = frozenset()


Rule = Callable[[Cutter, Environment], Iterator[Proposal]]
