"""The slots of an input that a region writes, such as a cache: which to write in a draw, and which must stay."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from kopt._torch.serving.tracing import autocast_off
from kopt.capture.index_checks import IndexChecker
from kopt.gates.numerics.yardstick import flat
from kopt.graph import tensors
from kopt.graph.ir import Graph, Node
from kopt.graph.rebuild import to_module

FIRST, MIDDLE, LAST, SCATTERED = "first", "middle", "last", "scattered"

_LEAST_REACH = 16  # for a counter that indexes nothing
_MOVES = ["index_copy", "index_put", "index_add", "slice_scatter", "select_scatter", "copy", "clone"]
_MOVING = {*(f"aten.{name}.default" for name in _MOVES), "aten.scatter.src", "aten.where.self"}


class Slots:
    """For a region, with its real inputs. Only ATen's own indexing is followed, and not a launch of the model's."""

    def __init__(self, region: Graph, real: Sequence[Tensor]) -> None:
        self._region, self._real, self._pure = region, real, region.without_writes()
        self._moves: set[int] = set(region.written)
        for i, node in enumerate(self._pure.nodes if region.written else ()):
            if _only_moves(node) and not self._moves.isdisjoint(node.reads()):
                self._moves.add(i)

    def positions(self, seed: int) -> dict[str, dict[int, Tensor]]:
        """Other values for the integer inputs that say where to write, by input. Eager has accepted each set."""
        found: dict[str, dict[int, Tensor]] = {}
        reach = max([_LEAST_REACH, *(size for i in self._region.written for size in self._real[i].shape)])
        for i in self._indexing():
            real = self._real[i]
            least, most = (int(x) for x in torch.aminmax(real))
            limit = min(reach, torch.iinfo(real.dtype).max - most)
            down, up = self._furthest(i, -1, max(least, 0)), self._furthest(i, 1, limit)
            drawn = {FIRST: real - down, MIDDLE: real + (up - down) // 2, LAST: real + up}
            order = torch.randperm(most + up - (least - down) + 1, generator=tensors.generator(seed + i))
            if len(order) >= real.numel():
                drawn[SCATTERED] = (order[: real.numel()] + least - down).view(real.shape).to(real)
            for name, values in drawn.items():
                trial = found.get(name, {}) | {i: tensors.fill(tensors.blank(real), values)}
                if self._accepts(trial) and not (name == SCATTERED and self._collides(trial)):
                    found[name] = trial
        return found

    def stray_write(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> tuple[int, Tensor] | None:
        """The first written input with other bits in a slot that the region leaves alone, and those slots."""
        written = self._region.written
        if not written or len(outputs) != len(self._region.outputs):
            return None
        now = dict(zip(written, outputs[-len(written) :], strict=True))
        for i, kept in self._kept(inputs).items():
            word, both_nan = tensors.word(now[i].dtype), flat(now[i]).isnan() & flat(inputs[i]).isnan()
            if (wrong := kept & (now[i].view(word) != inputs[i].view(word)) & ~both_nan).any():
                return i, wrong
        return None

    def _kept(self, inputs: Sequence[Tensor]) -> dict[int, Tensor]:
        """For each written input that the region only moves values into, the slots that it leaves alone."""
        written, origins = self._region.written, self._origins(inputs)
        pairs = zip(written, self._pure.outputs[-len(written) :], strict=True)
        return {i: origins[new] == origins[i] for i, new in pairs if i in origins and new in origins}

    def _collides(self, changes: dict[int, Tensor]) -> bool:
        """Whether fewer slots are written than in the example. Of two writes to one slot, either might win."""
        real, drawn = self._kept(self._real), self._kept(self._with(changes))
        return any(kept.sum() > real[i].sum() for i, kept in drawn.items())

    def _with(self, changes: dict[int, Tensor]) -> list[Tensor]:
        return [changes.get(i, x) for i, x in enumerate(self._real)]

    def _origins(self, inputs: Sequence[Tensor]) -> dict[int, Any]:
        """The ops that only move values, run on a number for each old slot, and on -1 for anything new."""
        nodes, runner = list(self._module.graph.nodes), fx.Interpreter(self._module, garbage_collect_values=False)
        origins: dict[fx.Node, Any] = {}
        count = 1

        def marked(read: fx.Node) -> Any:
            value = origins.get(read, runner.env[read])
            is_new = read not in origins and isinstance(value, Tensor) and value.is_floating_point()
            return torch.full_like(value, -1, dtype=torch.float64) if is_new else value

        with autocast_off():
            runner.run(*inputs)
        for i in sorted(self._moves):
            if i in self._region.written and inputs[i].is_floating_point():
                numbers = torch.arange(count, count := count + inputs[i].numel(), device=inputs[i].device)
                origins[nodes[i]] = torch.empty_like(inputs[i], dtype=torch.float64).copy_(numbers.view_as(inputs[i]))
            elif not origins.keys().isdisjoint(nodes[i].all_input_nodes):
                op: Any = nodes[i].target
                args, kwargs = fx.map_arg((nodes[i].args, nodes[i].kwargs), marked)
                origins[nodes[i]] = op(*args, **kwargs)
        return {i: origins[node] for i, node in enumerate(nodes) if node in origins}

    def _indexing(self) -> list[int]:
        """The integer data from which the moves' indices and masks are worked out, and the counters that it writes."""
        graph = self._pure
        needed = {read for i in self._moves for read in graph.nodes[i].reads() if read not in self._moves}
        needed.update(i for i in self._region.written if self._real[i].dim() < 2)
        for i in reversed(range(len(graph.nodes))):
            if i in needed and _is_whole(graph.nodes[i]):
                needed.update(graph.nodes[i].reads())
        data = (i for i in sorted(needed) if graph.nodes[i].kind == "data")
        return [i for i in data if graph.tensor(i).dtype.startswith("int") and graph.tensor(i).numel]

    def _furthest(self, number: int, sign: int, limit: int) -> int:
        """How far this input can move that way."""
        return _largest(lambda step: self._accepts({number: self._real[number] + sign * step}), limit)

    @functools.cached_property
    def _module(self) -> fx.GraphModule:
        return to_module(self._pure)

    @functools.cached_property
    def _checker(self) -> IndexChecker:
        checker = IndexChecker()
        with autocast_off(), checker.checking():
            self._module(*self._real)
        checker.past_first_call = True
        return checker

    def _accepts(self, changes: dict[int, Tensor]) -> bool:
        try:
            with autocast_off(), self._checker.checking():
                self._module(*self._with(changes))
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except (IndexError, RuntimeError):  # as for a division by zero
            return False
        return True


def _largest(holds: Callable[[int], bool], limit: int) -> int:
    low = 0
    while low < limit:
        middle = (low + limit + 1) // 2
        low, limit = (middle, limit) if holds(middle) else (low, middle - 1)
    return low


def _only_moves(node: Node) -> bool:
    return node.op in _MOVING or (node.kind == "view" and node.op != "aten.view.dtype")


def _is_whole(node: Node) -> bool:
    return node.tensor is None or "float" not in node.tensor.dtype
