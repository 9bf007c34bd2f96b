"""A plain RNN written as a Python loop, which a trace unrolls, with all of its steps in one launch."""

from collections.abc import Iterator, Sequence

from kopt.graph.ir import Tensor
from kopt.rules.draft import Draft, Role
from kopt.rules.linear import as_linear
from kopt.rules.matching import Region, Replay, RuleGraph
from kopt.rules.recurrent import residence
from kopt.rules.recurrent.loops import Operand, TimeStep, loops
from kopt.rules.recurrent.stacking import Stack, stacks
from kopt.rules.recurrent.sums import Sums

_SMALL_STEP = 2**25  # multiplications, which take an H100 no longer than a launch
_LONG = 16  # steps
_FAST_FLOAT64 = (80, 90, 100)
_PACKED = ("matrices", "hi", "lo", "scales", "biases", "up")


def unrolled_rnn(graph: RuleGraph) -> Iterator[Draft]:
    sums = Sums(graph)
    found = [steps for steps in loops(graph, sums) if graph.gpu.arch >= 80 and _suits(graph, steps)]
    stacked = stacks(graph, sums) if found else {}
    for steps in found:
        results = stacked.get(tuple(step.result for step in steps), [])
        region = graph.region([i for x in steps for i in x.nodes] + [i for x in results for i in x.nodes])
        if region is None or not {steps[-1].result, *(x.result for x in results)}.issuperset(region.site.outputs):
            continue
        state = graph.tensor(steps[0].result)
        products = [x for i in region.site.nodes if i not in graph.weight_only and (x := as_linear(graph, i))]
        small = sum(graph.tensor(x.right).numel for x in products) * state.shape[0] <= _SMALL_STEP * len(steps)
        # cuBLAS tends to sum a small product in many parts, so one over all steps could round more than the original.
        wide = small and state.dtype == "float32" and graph.gpu.arch in _FAST_FLOAT64
        draft = _Writer(region, "float64" if wide else state.dtype, steps, results).draft
        if (
            small
            and len(steps) >= _LONG
            and residence.programs(steps[0].cell, *state.shape) <= graph.gpu.multiprocessors
        ):
            draft.displaces = {Role.PRODUCT: [x.node for x in products]}  # the loop is bound by launches
        yield draft


def _suits(graph: RuleGraph, steps: Sequence[TimeStep]) -> bool:
    first = steps[0]
    x, state = graph.tensor(first.time_slice.sequence), graph.tensor(first.result)
    usual = residence.takes(x) and residence.takes(state) and first.time_slice.sequence not in graph.weight_only
    return usual and len(steps) >= residence.FEWEST_STEPS and residence.fits(graph.gpu, first.cell, *state.shape)


class _Writer:
    """Takes the whole graph's node numbers. The products outside the kernel are in `dtype`."""

    def __init__(self, region: Region, dtype: str, steps: Sequence[TimeStep], results: Sequence[Stack]) -> None:
        self._region, self._dtype = region, f"torch.{dtype}"
        summary = f"a loop of {len(steps)} RNN steps of {self._tensor(steps[0].result).shape[1]} units in one launch"
        summary += ", and its head as one product" * any(x.first.weight is not None for x in results)
        self.draft = Draft(region, summary, kernels=["recurrent.kernels.recurrence"], configs=residence.configs(region))
        self._recur(steps)
        values = {steps[-1].result: "last[0]"} | {x.result: self._stack(x, len(steps)) for x in results}
        outputs = (f"{values[i]}.to(torch.{self._tensor(i).dtype}).contiguous()" for i in region.site.outputs)
        self.draft.run.append(f"return {', '.join(outputs)}")

    def _recur(self, steps: Sequence[TimeStep]) -> None:
        """Sets `states` and `last`."""
        first, start = steps[0], steps[0].time_slice
        weights = [self._matrix(first.x), self._matrix(first.state), *map(self._vector, first.biases)]
        self.draft.prepared += _PACKED
        self.draft.prepare += [
            self._replay([first.x.weight, first.state.weight, *first.biases]),
            f'{", ".join(_PACKED)} = pack_layers([{", ".join(weights)}], "{first.cell}", 1, 1, False)',
            f"up = up.to({self._dtype})",
        ]
        self.draft.run += [
            self._replay([start.sequence, first.state.value]),
            f"x = {self._name(start.sequence)}.movedim({start.axis}, 0).narrow(0, {start.index}, {len(steps)})",
            f"x, h = x.to({self._dtype}), {self._name(first.state.value)}[None]",
            f'states, last, _ = recur(x, h, h, ({", ".join(_PACKED)}), "{first.cell}", 1, **config)',
        ]

    def _stack(self, stack: Stack, steps: int) -> str:
        """The variable that it sets."""
        entry, name, value = stack.first, self._name(stack.result), "states"
        if entry.weight is not None:
            head = {f"{name}_weight": f"{self._name(entry.weight)}.T"}
            head |= {f"{name}_bias": f"({' + '.join(map(self._vector, entry.biases))})"} if entry.biases else {}
            self.draft.prepare.append(self._replay([entry.weight, *entry.biases]))
            for kept, made in head.items():
                self.draft.keep(kept, f"{made}.to({self._dtype}, copy=True)")
            value = f"torch.nn.functional.linear(states, {', '.join(head)})"
        apart, joined = (steps, *entry.shape), self._tensor(stack.result).shape
        self.draft.run.append(f"{name} = {value}.reshape({apart}).movedim(0, {stack.axis}).reshape({joined})")
        return name

    def _name(self, number: int) -> str:
        return self._region.variable(self._region.inner(number))

    def _tensor(self, number: int) -> Tensor:
        return self._region.tensor(self._region.inner(number))

    def _replay(self, wanted: Sequence[int]) -> Replay:
        return self._region.replay(map(self._region.inner, wanted))

    def _matrix(self, operand: Operand) -> str:
        """Its rows of the weight, turned as `nn.RNN` holds them."""
        end = operand.first + self._tensor(operand.value).shape[1]
        return f"{self._name(operand.weight)}[{operand.first}:{end}].T"

    def _vector(self, bias: int) -> str:
        return f"{self._name(bias)}.flatten().float()"
