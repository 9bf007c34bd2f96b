"""The agents' conversations with their gate results: kept in the journal, and exported for fine-tuning."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from kopt.agents.conversation import Conversation
from kopt.agents.endpoint.chat import Message, Slot
from kopt.agents.protocols import Journal
from kopt.gates.candidate import Candidate


class Attempt(Struct, frozen=True):
    """One submission. `gate` is the one that failed; `speedup` is over torch.compile, on the region alone."""

    source: str
    passed: bool
    gate: str | None
    detail: str
    speedup: float | None


class Trajectory(Struct, frozen=True):
    """`messages` and `tools` are in OpenAI's chat format. A system message marks each fresh start of the prompt."""

    model: str
    slot: Slot
    messages: list[Message]
    tools: list[dict[str, Any]]
    attempts: list[Attempt]


def save_trajectory(conversation: Conversation, attempts: Sequence[Candidate] = ()) -> None:
    if not any(message["role"] == "assistant" for message in conversation.transcript):
        return
    journal, model = conversation.llm.journal, conversation.llm.model
    tools = [{"type": "function", "function": msgspec.to_builtins(tool)} for tool in conversation.tools.values()]
    trajectory = Trajectory(model, conversation.slot, conversation.transcript, tools, list(map(_attempt, attempts)))
    key = journal.key(trajectory)
    if journal.get(key, Trajectory) is None:
        journal.put(key, "trajectory", trajectory)


def read_trajectories(journal: Journal) -> Iterator[Trajectory]:
    found = list(journal.entries("trajectory", Trajectory))
    return (one for one in found if not any(_goes_on_from(one, other) for other in found))


def _goes_on_from(start: Trajectory, whole: Trajectory) -> bool:
    """A conversation that a budget or a dead endpoint cut short is kept again by the build that finishes it."""
    if (start.slot, start.model) != (whole.slot, whole.model):
        return False
    return len(start.messages) < len(whole.messages) and whole.messages[: len(start.messages)] == start.messages


def _attempt(candidate: Candidate) -> Attempt:
    failure, timing = candidate.trial.failure, candidate.trial.timing
    gate, detail = (failure.gate, failure.detail) if failure else (None, "")
    return Attempt(candidate.source, failure is None, gate, detail, timing.speedup if timing else None)
