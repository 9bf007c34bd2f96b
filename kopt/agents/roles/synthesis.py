"""The synthesis agent writes a region's first replacement."""

from kopt.agents.brief import Brief, reference
from kopt.agents.endpoint.chat import Slot
from kopt.agents.endpoint.llm import Llm
from kopt.agents.prompting import prompt
from kopt.agents.roles.writer import Writer


def synthesis(llm: Llm, region: str, brief: Brief, part: str) -> Writer:
    """`part` is a replacement that already serves part of the region, or empty."""

    def opening(latest: str, room: int) -> str:
        return prompt("synthesis", room, region=brief.text(), reference=starting_point(brief, part, latest))

    return Writer(llm, Slot("synthesis", region), opening)


def starting_point(brief: Brief, part: str, latest: str) -> str:
    if latest:
        return reference("Your latest source", latest, 7000)
    if part:
        return reference("A replacement that already serves part of it, which yours must beat", part, 5500)
    return reference("What Inductor generated", brief.inductor_source, 2500)
