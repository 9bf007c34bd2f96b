"""The part of gate 1 that only a range needs: a candidate that has passed the rest assumes no size."""

from collections.abc import Sequence

from kopt.bundle.schema import GateResult, Setting
from kopt.capture.model import CapturedModel
from kopt.gates.errors import failed_by
from kopt.graph.regions import Site
from kopt.graph.replacement import LoadedReplacement
from kopt.runtime.prepared import WeightStore
from kopt.runtime.stitching import PlacedReplacement, patches_for
from kopt.workers.device import using


def gate_open_sizes(
    model: CapturedModel,
    call: int,
    source: str,
    pinned: tuple[dict[str, Setting], dict[str, int]],
    sites: Sequence[Site],
) -> GateResult:
    """Traces the candidate at each site with the range's symbolic sizes, as serving it would."""
    graph = model.calls[call].runs[0].graphs[0].source
    try:
        program = LoadedReplacement(source, *pinned)
        with using(model.device):
            placed = [PlacedReplacement(program, site.inputs, site.outputs) for site in sites]
            patches_for(graph, placed, WeightStore(frozen=model.settings.frozen))
    except Exception as error:  # noqa: BLE001 - a gate that throws has failed
        return failed_by(error, "static")
    return GateResult("static", "passed", "It assumes nothing of the sizes but their bounds.")
