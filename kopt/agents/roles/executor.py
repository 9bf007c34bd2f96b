"""The executor changes a replacement: to carry out a plan, or to mend what the whole model showed."""

from kopt.agents.brief import Brief
from kopt.agents.endpoint.chat import Slot
from kopt.agents.endpoint.llm import Llm
from kopt.agents.prompting import prompt
from kopt.agents.roles.writer import Writer


def executor(llm: Llm, slot: Slot, brief: Brief, source: str, task: str) -> Writer:
    def opening(latest: str, room: int) -> str:
        return prompt("executor", room, region=brief.text(), source=latest, task=task)

    return Writer(llm, slot, opening, source)
