"""Timing a block with a set of candidates in it, against Inductor's code for that block."""

from collections.abc import Sequence

from kopt.bundle.schema import GateResult
from kopt.errors import ResourceError
from kopt.gates.errors import failed_by
from kopt.graph.replacement import LoadedReplacement
from kopt.pipeline.device.device_region import device_of, device_region, make_room, recover
from kopt.pipeline.device.schema import Placed, RegionInputs
from kopt.runtime.stitching import PlacedReplacement
from kopt.workers.device import using


def time_block(inputs: RegionInputs, placed: Sequence[Placed]) -> GateResult:
    """It fails only if the block could not be run. Gate 3 judges the answers."""
    device = device_of(inputs)
    try:
        loaded = [(LoadedReplacement(one.source, *one.pinned), one.sites) for one in placed]
        patches = [PlacedReplacement(one, site.inputs, site.outputs) for one, sites in loaded for site in sites]
        with using(device):
            block = device_region(inputs, device)
            timing = block.time_against_baseline(block.stitched(patches), closely=True)
            make_room(device)
        return GateResult("speed", "passed", timing=timing)
    except ResourceError:
        raise
    except Exception as error:  # noqa: BLE001 - a candidate can raise anything
        recover(device)
        return failed_by(error, "speed")
