"""A model's blocks and their regions in words, for `kopt explain` and the reports."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from kopt.bundle.schema import BlockProfile, BuildRecord
from kopt_cli.formatting import milliseconds, ops

HEADER = ("region", "ops", "sites", "time", "floor")
ID_LENGTH = 8

# By a region's id: its ops, and what is to be said of it.
Regions = Mapping[str, tuple[Sequence[str], str]]


def decided(build: BuildRecord) -> Regions:
    return {
        one.region[:ID_LENGTH]: (one.ops, f"replaced by {one.replacement}" if one.replacement else one.reason)
        for one in build.decisions
    }


def titles(blocks: Sequence[BlockProfile]) -> list[str]:
    totals = defaultdict[int, float](float)
    for block in blocks:
        totals[block.call] += block.ms

    def title(block: BlockProfile) -> str:
        call = f"call {block.call}" if len(totals) > 1 else "the call"
        share = f" ({block.ms / totals[block.call]:.0%} of {call})" if totals[block.call] else ""
        times = f"{milliseconds(block.ms)}{share}, {milliseconds(block.ms - block.floor_ms)} above its floor"
        return f"{block.repeats} x [{ops(block.ops)}]: {times}"

    return list(map(title, blocks))


def rows(block: BlockProfile, regions: Regions) -> list[tuple[str, ...]]:
    """In the columns of HEADER, and then what is said of the region."""
    found: list[tuple[str, ...]] = []
    for one in block.regions:
        names, remark = regions.get(name := one.region[:ID_LENGTH], ((), ""))
        floor = milliseconds(one.floor_ms) if one.floor_known else "unknown"
        found.append((name + "*" * one.overlaps, ops(names), str(one.count), milliseconds(one.ms), floor, remark))
    if block.outside_ms:
        found.append(("", "ops that can enter no region", "", milliseconds(block.outside_ms), "", ""))
    return found


def legend(blocks: Sequence[BlockProfile]) -> list[str]:
    regions = [one for block in blocks for one in block.regions]
    notes = {
        "A region with * overlaps the others, which add up to their block's time.": any(x.overlaps for x in regions),
        "A floor is unknown where the ops ran faster than its estimate.": not all(x.floor_known for x in regions),
    }
    return [note for note, applies in notes.items() if applies]
