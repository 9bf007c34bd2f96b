"""How often chance decides: a correct kernel that gate 2 rejects, or an unchanged model that gate 4 accepts."""

from collections.abc import Sequence
from typing import Any

import torch
from msgspec import structs
from torch import Tensor

from benchmarks.gates.cases import TWINS, twin_source
from benchmarks.gates.judging import Run
from benchmarks.gates.paper import GAMMA
from benchmarks.gates.problems import PROBLEMS, spec
from benchmarks.gates.rows import Row
from kopt.gates.harness.region_runs import Compiled
from kopt.gates.region import RegionGate
from kopt.gates.speed_verdict import judge_gain
from kopt.graph import tensors
from kopt.graph.rebuild import to_module
from kopt.graph.replacement import LoadedReplacement
from kopt.graph.trace import AtenGraph, trace_function
from kopt.options import Options
from kopt.pipeline.session.session import Session
from kopt.pipeline.session.setup import run_session
from kopt.pipeline.stages.gate_1_2_region import try_source
from kopt.pipeline.stages.gate_4_speed import time_model
from kopt.pipeline.stages.selection import choose
from kopt.pipeline.stages.stitching import stitch
from kopt.pipeline.stages.survey import survey_model
from kopt.runtime.prepared import WeightStore
from kopt.runtime.stitching import PlacedReplacement, compile_stitched

_SEEDS_A_ROW = 50
_UNCHANGED = "import torch\n\n\ndef run(x, w, bias):\n    return torch.addmm(bias, x, w.t())\n"


class Interpreted(LoadedReplacement):
    """Runs once a draw. The interpreter would give the same bits again, and Inductor calls it unchanged."""

    _last: tuple[list[Tensor], Any] | None = None

    def run(self, data: Sequence[Tensor], prepared: Sequence[Tensor]) -> Any:
        given = [*data, *prepared]
        if self._last is None or not all(map(tensors.same_bits, given, self._last[0])):
            self._last = list(map(tensors.copy, given)), super().run(data, prepared)
        return self._last[1]


@torch.no_grad()
def judge_seeds(run: Run, twin: str, seeds: range) -> None:
    """Each seed gives new inputs, weights and draws. Inductor compiles once for all of them."""
    on_gpu = run.device == "cuda"
    problem, replacement = PROBLEMS[TWINS[twin]], (LoadedReplacement if on_gpu else Interpreted)(twin_source(twin))
    inputs = problem.tensors(0, run.device)
    graph = trace_function(problem.fn, inputs, problem.weights)

    def compiled(*placed: PlacedReplacement) -> Compiled:
        module = to_module(graph)
        source = AtenGraph(module, graph, list(module.graph.nodes), inputs, inputs, ())
        return compile_stitched(source, placed, WeightStore(), {})

    def direct(*given: Tensor) -> Sequence[Tensor]:
        data, weights = problem.split(given)
        return replacement.run(data, replacement.prepare(weights))

    baseline, stitched = (
        compiled(),
        compiled(PlacedReplacement(replacement, graph.inputs, graph.outputs)) if on_gpu else direct,
    )
    for start in range(0, len(seeds), _SEEDS_A_ROW):
        some, faults = seeds[start : start + _SEEDS_A_ROW], []
        for seed in some:
            result = RegionGate(graph, problem.tensors(seed, run.device), baseline, seed, None).judge(
                replacement, stitched
            )
            if result.status != "passed":
                faults.append(f"Seed {seed}: {result.detail}")
        row = Row("seeds", TWINS[twin], twin, run.machine, detail=" ".join(faults))
        run.record(structs.replace(row, runs=len(some), accepted=len(some) - len(faults)))


def judge_speed(run: Run, runs: int) -> None:
    """The replacement is the region's own op. Against itself, not even the cost of `kopt.load`'s wrapper differs."""

    async def work(session: Session) -> None:
        survey = await survey_model(session)
        region = survey.whole_graph()
        assert region is not None
        candidate = await try_source(session, region, _UNCHANGED, "file:unchanged", "the same op")
        staged = stitch(session, 0, choose(survey, 0, [candidate]))
        for name, against in {"against `torch.compile`": None, "against itself": staged}.items():
            results = [await time_model(session, 0, staged, against) for _ in range(runs)]
            speedups = sorted(result.timing.speedup for result in results if result.timing)
            if len(speedups) < runs:
                raise RuntimeError(f"A timing failed: {max(result.detail for result in results)}")
            ours = sum(judge_gain(result).status == "passed" for result in results)
            theirs = sum(speedup * GAMMA >= 1 for speedup in speedups)
            row = Row("speed", "wide_linear", name, run.machine, runs=runs, accepted=ours, paper_accepted=theirs)
            run.record(structs.replace(row, detail=f"{speedups[0]:.3f}x to {speedups[-1]:.3f}x"))

    run_session(spec("wide_linear", run.device), Options(quiet=True, workers=1), work)
