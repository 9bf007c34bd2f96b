"""A graph's time and floor, op by op, so that any site's are a sum and nothing is counted twice. Imports no torch."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from msgspec import structs

from kopt.bundle.schema import Environment, Launch
from kopt.graph.ir import Graph
from kopt.graph.launch import buffer_of
from kopt.graph.regions import Cutter, Site
from kopt.profile.attribution import does_work, is_library, maker
from kopt.profile.roofline import Ceilings, floor_ms, flops, least_work
from kopt.profile.traffic import operands, size_of, written

# The ceilings are the rates of one copy and one matmul. A kernel at the device's limit may beat them by this much.
_RATE_ERROR = 1.1
# In the times of an empty launch. The rate of a shorter call is too uncertain to raise a ceiling.
_LONG_LAUNCH = 50


class Costs:
    """For one run of one graph. `unlabelled_ms` is the time of launches that belong to no op."""

    def __init__(
        self,
        cutter: Cutter,
        launches: Sequence[Launch],
        inlined: Collection[int],
        ceilings: Ceilings,
        environment: Environment,
    ) -> None:
        self._cutter, self._graph, self._launches = cutter, cutter.graph, launches
        self._inlined, self._environment = set(inlined), environment
        self._ceilings = _raised(ceilings, self._graph, launches, environment)
        self._ms, self._floors = [0.0] * len(self._graph.nodes), [0.0] * len(self._graph.nodes)
        self._in_launches, self._refuted = defaultdict[int, list[int]](list), set[int]()
        self.unlabelled_ms = sum(launch.ms for launch in launches if not launch.nodes)
        for number, launch in enumerate(launches):
            weights = _weights(self._graph, launch)
            total = sum(weights)
            for i, weight in zip(launch.nodes, weights, strict=True):
                self._ms[i] += launch.ms * weight / total
                self._in_launches[i].append(number)
        # A weight's transform joins every region that reads it, so its readers share its time.
        for i in sorted(cutter.weight_only - cutter.shared):
            if self._ms[i] and (users := cutter.users[i]):
                for user in users:
                    self._ms[user] += self._ms[i] / len(users)
                self._ms[i] = 0.0
        self._fetched = self._bytes_to_fetch()

    def ms(self, nodes: Iterable[int]) -> float:
        return math.fsum(self._ms[i] for i in nodes)

    def launches(self, site: Site) -> tuple[Launch, ...]:
        numbers = {number for i in site.nodes for number in self._in_launches.get(i, ())}
        return tuple(self._launches[number] for number in sorted(numbers))

    def fused(self) -> list[set[int]]:
        """The ops of each launch, joined where one op takes several launches, as a norm's statistics may.

        The sets share no op, and hold all the time of those that can enter a region.
        """
        graph, weight_only = self._graph, self._cutter.weight_only
        free = {i for i in range(len(graph.nodes)) if does_work(graph, i) and not (graph.stays(i) or i in weight_only)}
        groups = {i: {i} for i in sorted(free) if self._ms[i] or i in self._in_launches}
        called = {i for x in self._launches if is_library(x.name, x.kind) for i in x.nodes}.union(graph.launches)
        # One kernel may copy the operands of several library calls, which does not join them.
        joined = [x.nodes for x in self._launches if is_library(x.name, x.kind) or called.isdisjoint(x.nodes)]
        for own in graph.launches:  # a region holds the buffers that such a kernel fills
            buffers = (buffer_of(graph, self._cutter.users, read) for read in graph.nodes[own].reads())
            joined.append((own, *itertools.chain.from_iterable(buffers)))
        for nodes in joined:
            members = [i for i in nodes if i in groups]
            for i in members:
                small, large = sorted((groups[i], groups[members[0]]), key=len)
                if small is not large:
                    large |= small
                    groups.update(dict.fromkeys(small, large))
        return list({id(group): group for group in groups.values()}.values())

    def settle_floor(self, group: Site, content: Graph) -> tuple[float, bool]:
        """A fusion group's floor, and whether it is known. Its ops share that floor as they share its time.

        A time well under the estimate proves the estimate wrong. All that is known then is that a launch is needed.
        """
        ms, estimate = self.ms(group.nodes), self._estimate(group, content)
        known = estimate - self._ceilings.launch_ms <= ms * _RATE_ERROR
        floor = min(estimate if known else self._ceilings.launch_ms, ms)
        for i in group.nodes:
            if self._ms[i]:
                self._floors[i] = floor * self._ms[i] / ms
                self._refuted.update(() if known else [i])
        return floor, known

    def floor(self, site: Site, content: Graph) -> tuple[float, bool]:
        """Any other site's, once the groups' are settled. Part of a fused kernel costs less than it would alone."""
        in_place = math.fsum(self._floors[i] for i in site.nodes)
        return min(self._estimate(site, content), in_place, self.ms(site.nodes)), self._refuted.isdisjoint(site.nodes)

    def _estimate(self, site: Site, content: Graph) -> float:
        """Replacements are traced into the graph, so what Inductor keeps out of memory can stay out."""
        graph = self._graph
        limits = {n: self._fetched[graph.base(i)] for n, i in enumerate(site.inputs)}
        limits |= {n: 0 for n, i in enumerate(site.nodes, len(site.inputs)) if maker(graph, i) in self._inlined}
        return floor_ms(content, self._ceilings, self._environment, limits)

    def _bytes_to_fetch(self) -> list[float]:
        """For each value: its own bytes, or those from which an inlined one is computed, if they are fewer."""
        graph, fetched = self._graph, list[float]()
        for i, node in enumerate(graph.nodes):
            sources = sum(fetched[graph.base(read)] for read in node.reads()) if i in self._inlined else math.inf
            fetched.append(min(size_of(graph, i) if node.tensor else math.inf, sources))
        return fetched


def _raised(ceilings: Ceilings, graph: Graph, launches: Sequence[Launch], environment: Environment) -> Ceilings:
    """With the best rate of arithmetic that the device has shown, in the probe or in the model's library calls."""
    long = (x for x in launches if x.kind == "vendor" and x.ms > _LONG_LAUNCH * ceilings.launch_ms)
    rates = [least_work(graph, (graph.nodes[i] for i in x.nodes), environment) / x.ms for x in long]
    return structs.replace(ceilings, flops=max([ceilings.flops, *rates]))


def _weights(graph: Graph, launch: Launch) -> list[float]:
    """A library call's time goes to its products. A fused kernel's goes to its ops by the bytes that each handles."""
    products = [flops(graph, graph.nodes[i]) for i in launch.nodes]
    if is_library(launch.name, launch.kind) and any(products):
        return products
    return [max(_handled(graph, i), 1.0) for i in launch.nodes]


def _handled(graph: Graph, number: int) -> float:
    read = sum(share * size_of(graph, i) for i, share in operands(graph, number))
    return read + (written(graph, number) if graph.nodes[number].tensor else read)
