"""A region of the model, with every place where it occurs."""

from dataclasses import dataclass, field

from kopt.bundle.schema import Launch
from kopt.graph.ir import Graph
from kopt.graph.printing import op_names
from kopt.graph.regions import Site
from kopt.rules import Proposal


@dataclass(frozen=True)
class Place:
    """A site in one graph of one call. `ms` is for all the `runs` that one call makes of its graph."""

    call: int
    graph: int
    site: Site
    launches: tuple[Launch, ...] = ()
    ms: float = 0.0
    runs: int = 1
    sample: int = 0


@dataclass(eq=False)
class Region:
    fingerprint: str
    graph: Graph
    places: list[Place] = field(default_factory=list)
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
        return sum(place.runs for place in self.places)

    @property
    def ms(self) -> float:
        return sum(place.ms for place in self.places)

    @property
    def floor_ms(self) -> float:
        return self.floor_each_ms * self.count

    @property
    def calls_vendor(self) -> bool:
        return any(launch.kind == "vendor" for place in self.places for launch in place.launches)


def first_ops(ops: tuple[str, ...]) -> str:
    return ", ".join(ops[:4]) + (", ..." if len(ops) > 4 else "")
