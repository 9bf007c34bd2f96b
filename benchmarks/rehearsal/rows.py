"""What a rehearsal finds: one JSON line for each problem."""

import traceback
from collections.abc import Callable

from msgspec import Struct


class Tried(Struct, frozen=True, omit_defaults=True):
    """`spills` has the bytes of registers that each kernel spills, and `tokens` the source's length for an agent."""

    rule: str
    ops: str
    fault: str = ""
    spills: dict[str, int] = {}
    tokens: int = 0


class Row(Struct, frozen=True, omit_defaults=True):
    """`skipped` says why the problem itself could not be set up."""

    problem: str
    variant: str
    tried: list[Tried] = []
    skipped: str = ""
    seconds: float = 0.0


def fault(step: Callable[[], str | None]) -> str:
    """What the step returns or raises."""
    try:
        return step() or ""
    except Exception as raised:  # noqa: BLE001 - finding these is the point
        error: BaseException = raised
        while cause := error.__cause__:
            error = cause
        frames = traceback.extract_tb(error.__traceback__)[-4:]
        return f"{type(error).__name__}: {str(error)[:400]} (in {' > '.join(frame.name for frame in frames)})"
