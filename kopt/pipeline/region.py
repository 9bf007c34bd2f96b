"""A region of the model, with every site where it occurs."""

from dataclasses import dataclass, field
from typing import Any, Self

from kopt.bundle.schema import Launch
from kopt.graph.ir import Graph
from kopt.graph.printing import op_names
from kopt.graph.regions import Site
from kopt.rules import Proposal


class ModelSite(Site, frozen=True):
    """A site, with the call and graph that it is in. Its times are for all the `runs` that one call makes of its graph.

    Without `floor_known`, some of its ops ran faster than their estimate, so their floor is only that of a launch.
    """

    call: int
    graph: int
    launches: tuple[Launch, ...] = ()
    ms: float = 0.0
    runs: int = 1
    sample: int = 0
    floor_ms: float = 0.0
    floor_known: bool = True
    is_group: bool = False  # one of Inductor's fusion groups, which share no time

    @classmethod
    def of(cls, call: int, graph: int, site: Site, **rest: Any) -> Self:
        return cls(site.nodes, site.inputs, site.outputs, call, graph, **rest)


@dataclass(eq=False)
class Region:
    fingerprint: str
    graph: Graph
    sites: list[ModelSite] = field(default_factory=list)
    proposals: list[Proposal] = field(default_factory=list)

    @property
    def id(self) -> str:
        return self.fingerprint[:8]

    @property
    def ops(self) -> tuple[str, ...]:
        return op_names(self.graph, range(len(self.graph.nodes)))

    @property
    def label(self) -> str:
        return f"{self.id} ({first_ops(self.ops)})"

    @property
    def count(self) -> int:
        return sum(site.runs for site in self.sites)

    @property
    def ms(self) -> float:
        return sum(site.ms for site in self.sites)

    @property
    def floor_ms(self) -> float:
        return sum(site.floor_ms for site in self.sites)

    @property
    def floor_each_ms(self) -> float:
        return self.floor_ms / self.count

    @property
    def floor_known(self) -> bool:
        return all(site.floor_known for site in self.sites)

    @property
    def is_group(self) -> bool:
        return any(site.is_group for site in self.sites)

    @property
    def calls_vendor(self) -> bool:
        return any(launch.kind == "vendor" for site in self.sites for launch in site.launches)


def first_ops(ops: tuple[str, ...]) -> str:
    return ", ".join(ops[:4]) + (", ..." if len(ops) > 4 else "")
