"""The agents' conversations with their gate results: kept in the journal, and exported for fine-tuning."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from kopt.agents.endpoint.chat import Message, Slot
from kopt.agents.loop import Conversation
from kopt.agents.roles.writer import Attempt
from kopt.errors import UsageError
from kopt.pipeline.journal import Journal, journal_key
from kopt.pipeline.workdir import JOURNAL


class Verdict(Struct, frozen=True):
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
    attempts: list[Verdict]


def keep(journal: Journal, model: str, conversation: Conversation, attempts: Sequence[Attempt] = ()) -> None:
    if not any(message["role"] == "assistant" for message in conversation.transcript):
        return
    tools = [{"type": "function", "function": msgspec.to_builtins(tool)} for tool in conversation.tools.values()]
    trajectory = Trajectory(model, conversation.slot, conversation.transcript, tools, list(map(_verdict, attempts)))
    key = journal_key(trajectory)
    if journal.get(key, Trajectory) is None:
        journal.put(key, "trajectory", trajectory)


def trajectories(work_dir: str) -> Iterator[Trajectory]:
    folder = Path(work_dir, JOURNAL)
    if not (folder / "journal.jsonl").is_file():
        raise UsageError(f"{work_dir} holds no journal. Give the --work-dir of a build; by default that is .kopt.")
    with Journal(folder) as journal:
        found: list[Trajectory] = list(journal.entries("trajectory", Trajectory))
    return (one for one in found if not any(_goes_on_from(one, other) for other in found))


def _goes_on_from(start: Trajectory, whole: Trajectory) -> bool:
    """A conversation that a budget or a dead endpoint cut short is kept again by the build that finishes it."""
    if (start.slot, start.model) != (whole.slot, whole.model):
        return False
    return len(start.messages) < len(whole.messages) and whole.messages[: len(start.messages)] == start.messages


def _verdict(attempt: Attempt) -> Verdict:
    failure, timing = attempt.trial.failure, attempt.trial.timing
    gate, detail = (failure.gate, failure.detail) if failure else (None, "")
    return Verdict(attempt.source, failure is None, gate, detail, timing.speedup if timing else None)
