"""The summariser turns a change and its measured effect into a lesson for later plans."""

import contextlib
import difflib

from msgspec import Struct

from kopt.agents.endpoint.chat import Slot, Unanswered
from kopt.agents.endpoint.llm import Llm
from kopt.agents.loop import Conversation
from kopt.agents.prompting import clip, prompt
from kopt.agents.tools import BadCall, arguments_of, one_line, tool

_LESSON_LENGTH = 400


class Lesson(Struct):
    """Records the lesson."""

    lesson: str


RECORD = tool("record", Lesson)


class Summariser:
    def __init__(self, llm: Llm, slot: Slot, plan: str, before: str, after: str, effect: str) -> None:
        diff = "\n".join(difflib.unified_diff(before.splitlines(), after.splitlines(), lineterm="", n=1))
        self._plan = plan

        def opening(room: int) -> str:
            return f"Plan: {plan}\n\nEffect: {effect}\n\n```diff\n{clip(diff, min(2500, room // 2))}\n```"

        self.conversation = Conversation(llm, slot, prompt("summariser"), opening)

    async def summarise(self) -> str:
        """Without a usable answer, the plan stands for the lesson."""
        lesson = self._plan
        with contextlib.suppress(Unanswered, BadCall):
            call, *_ = await self.conversation.next_calls([RECORD])
            lesson = arguments_of(call, RECORD, Lesson).lesson.strip() or lesson
        return one_line(lesson, _LESSON_LENGTH)
