"""A plain RNN written as a Python loop, which a trace unrolls, with all of its steps in one launch."""

from collections.abc import Iterator, Sequence

from kopt.bundle.schema import Environment
from kopt.graph.regions import Cutter
from kopt.rules.hardware import Gpu, gpu_of
from kopt.rules.linear import as_linear
from kopt.rules.proposal import Proposal
from kopt.rules.recurrent import residence
from kopt.rules.recurrent.collecting import collections
from kopt.rules.recurrent.loops import Step, loops
from kopt.rules.recurrent.sums import Sums
from kopt.rules.recurrent.writing import Writer

_SMALL_STEP = 2**25  # multiplications, which take an H100 no longer than a launch
_LONG = 16  # steps
_FAST_FLOAT64 = (80, 90, 100)
_PRODUCT_RULES = ("split_matmul", "library_activation", "fused_matmul", "fused_mlp", "thin_matmul")


def propose(cutter: Cutter, environment: Environment) -> Iterator[Proposal]:
    graph, gpu, sums = cutter.graph, gpu_of(environment), Sums(cutter)
    found = [steps for steps in loops(graph, sums) if gpu.arch >= 80 and _suits(cutter, steps, gpu)]
    collected = collections(graph, sums) if found else {}
    for steps in found:
        results = collected.get(tuple(step.result for step in steps), [])
        site = cutter.cut([i for x in steps for i in x.nodes] + [i for x in results for i in x.nodes])
        if site is None or not {steps[-1].result, *(x.result for x in results)}.issuperset(site.outputs):
            continue
        state = graph.tensor(steps[0].result)
        products = [x for i in site.nodes if i not in cutter.weight_only and (x := as_linear(graph, i))]
        small = sum(graph.tensor(x.right).numel for x in products) * state.shape[0] <= _SMALL_STEP * len(steps)
        # cuBLAS tends to sum a small product in many parts, so one over all steps could round more than the original.
        wide = small and state.dtype == "float32" and gpu.arch in _FAST_FLOAT64
        programs = residence.programs(steps[0].cell, *state.shape)
        launch_bound = small and len(steps) >= _LONG and programs <= gpu.multiprocessors
        outdone = frozenset((rule, x.node) for rule in _PRODUCT_RULES for x in products if launch_bound)
        summary = f"a loop of {len(steps)} RNN steps of {state.shape[1]} units in one launch"
        summary += ", and its head as one product" * any(x.first.weight is not None for x in results)
        writer = Writer(graph, site, "float64" if wide else state.dtype)
        text = writer.module(summary, steps, results, environment.device == "cuda")
        yield Proposal("unrolled_rnn", site, text, summary, uses_triton=True, outdoes=outdone)


def _suits(cutter: Cutter, steps: Sequence[Step], gpu: Gpu) -> bool:
    first = steps[0]
    x, state = cutter.graph.tensor(first.place.sequence), cutter.graph.tensor(first.result)
    usual = residence.takes(x) and residence.takes(state) and first.place.sequence not in cutter.weight_only
    return usual and len(steps) >= residence.FEWEST_STEPS and residence.fits(gpu, first.cell, *state.shape)
