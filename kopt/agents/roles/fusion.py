"""The fusion agent writes one replacement for several adjacent regions."""

from collections.abc import Sequence

from kopt.agents.brief import Brief
from kopt.agents.endpoint.chat import Slot
from kopt.agents.endpoint.llm import Llm
from kopt.agents.prompting import prompt
from kopt.agents.roles.synthesis import starting_point
from kopt.agents.roles.writer import Writer


def fusion(llm: Llm, region: str, brief: Brief, part: str, members: Sequence[str], reason: str) -> Writer:
    def opening(latest: str, room: int) -> str:
        given = {"region": brief.text(), "reference": starting_point(brief, part, latest)}
        return prompt("fusion", room, **given, count=len(members), members="; ".join(members), reason=reason)

    return Writer(llm, Slot("fusion", region), opening)
