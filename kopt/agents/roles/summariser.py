"""The summariser turns a change and its measured effect into a lesson for later plans."""

import difflib

from msgspec import Struct

from kopt.agents.conversation import Conversation
from kopt.agents.endpoint.chat import Slot
from kopt.agents.endpoint.llm import Llm
from kopt.agents.prompting import clip, one_line, prompt
from kopt.agents.tools import tool
from kopt.agents.trajectories import save_trajectory

_LESSON_LENGTH = 400


class Lesson(Struct):
    """Records the lesson."""

    lesson: str


RECORD = tool("record", Lesson)


async def summarise(llm: Llm, slot: Slot, plan: str, before: str, after: str, effect: str) -> str:
    """Without a usable answer, the plan stands for the lesson."""
    diff = "\n".join(difflib.unified_diff(before.splitlines(), after.splitlines(), lineterm="", n=1))

    def first_message(room: int) -> str:
        return f"Plan: {plan}\n\nEffect: {effect}\n\n```diff\n{clip(diff, min(2500, room // 2))}\n```"

    conversation = Conversation(llm, slot, prompt("summariser"), first_message)
    answer = await conversation.ask_once(RECORD, Lesson)
    save_trajectory(conversation)
    return one_line(answer.lesson if answer and answer.lesson.strip() else plan, _LESSON_LENGTH)
