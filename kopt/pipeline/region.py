"""A region of the model, with every site where it occurs."""

from dataclasses import dataclass, field
from typing import Any, Self

from kopt.bundle.schema import Launch
from kopt.graph.ir import Graph
from kopt.graph.printing import op_names
from kopt.graph.regions import Site
from kopt.rules import Proposal


class ModelSite(Site, frozen=True):
    """A site, with the call and graph that it is in. `ms` is for all the `runs` that one call makes of its graph."""

    call: int
    graph: int
    launches: tuple[Launch, ...] = ()
    ms: float = 0.0
    runs: int = 1
    sample: int = 0

    @classmethod
    def of(cls, call: int, graph: int, site: Site, **rest: Any) -> Self:
        return cls(site.nodes, site.inputs, site.outputs, call, graph, **rest)


@dataclass(eq=False)
class Region:
    fingerprint: str
    graph: Graph
    sites: list[ModelSite] = field(default_factory=list)
    proposals: list[Proposal] = field(default_factory=list)
    floor_each_ms: float = 0.0
    is_group: bool = False  # one of Inductor's fusion groups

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
        return self.floor_each_ms * self.count

    @property
    def calls_vendor(self) -> bool:
        return any(launch.kind == "vendor" for site in self.sites for launch in site.launches)


def first_ops(ops: tuple[str, ...]) -> str:
    return ", ".join(ops[:4]) + (", ..." if len(ops) > 4 else "")
