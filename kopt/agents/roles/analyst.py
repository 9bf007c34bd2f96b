"""The strategy analyst decides, in one question, which regions to fuse and which to optimise alone."""

from collections.abc import Sequence

from msgspec import Struct

from kopt.agents.conversation import Conversation
from kopt.agents.endpoint.chat import Slot
from kopt.agents.endpoint.llm import Llm
from kopt.agents.prompting import clip, one_line, prompt
from kopt.agents.tools import tool
from kopt.agents.trajectories import save_trajectory
from kopt.graph.ir import Graph
from kopt.graph.printing import describe


class Listing(Struct, frozen=True):
    """What the analyst is told of a region. Times are sums over its `count` sites; `feeds` names its readers.

    A block has none of those, and `holds` names the regions in it.
    """

    id: str
    ops: tuple[str, ...]
    graph: Graph
    calls_vendor: bool
    count: int
    ms: float
    floor_ms: float
    feeds: tuple[str, ...]
    holds: tuple[str, ...] = ()


class Group(Struct):
    regions: list[str]
    reason: str = ""


class Groups(Struct):
    """Lists the groups of region ids to fuse, each with its reason. Every other region is optimised alone."""

    fuse: list[Group]


DECIDE = tool("decide", Groups)


async def choose_fusions(llm: Llm, regions: Sequence[Listing]) -> list[Group]:
    """Nothing is fused if no two regions are adjacent or in one block, or without a usable answer."""
    if not any(region.feeds or region.holds for region in regions):
        return []
    table = "\n\n".join(map(_describe, regions))
    conversation = Conversation(llm, Slot("analyst", "model"), prompt("analyst"), lambda room: clip(table, room))
    answer = await conversation.ask_once(DECIDE, Groups)
    save_trajectory(conversation)
    return [Group(group.regions, one_line(group.reason, 400)) for group in answer.fuse] if answer else []


def _describe(region: Listing) -> str:
    def types(numbers: Sequence[int]) -> str:
        return ", ".join(describe(region.graph.tensor(i)).partition(" stride")[0] for i in numbers[:8])

    times = f"  occurs {region.count} times; {region.ms:.4g} ms in all, floor {region.floor_ms:.4g} ms"
    if region.holds:
        return f"Block {region.id}: {len(region.ops)} ops, among them the regions {', '.join(region.holds)}\n{times}"
    return (
        f"{region.id}: {', '.join(region.ops)}{' (with a library call)' if region.calls_vendor else ''}\n{times}\n"
        f"  reads {types(region.graph.inputs)}\n  writes {types(region.graph.outputs)}\n"
        f"  feeds: {', '.join(region.feeds) or 'none of these'}"
    )
