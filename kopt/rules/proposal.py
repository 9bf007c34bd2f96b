"""What a rule is given, and what it gives back."""

from collections.abc import Callable, Iterator

from msgspec import Struct

from kopt.bundle.schema import Environment
from kopt.graph.regions import Cutter, Site

TIES_TO_EVEN = "TIES_AWAY = False"  # the line by which a source offers a twin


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

    @property
    def twin(self) -> str | None:
        """The source with TF32's ties rounded away from zero, if it has that choice. cuDNN's kernels differ in it."""
        head, line, rest = self.source.partition(f"\n{TIES_TO_EVEN}\n")
        return head + line.replace("False", "True") + rest if line else None


Rule = Callable[[Cutter, Environment], Iterator[Proposal]]
