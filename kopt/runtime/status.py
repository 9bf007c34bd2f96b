"""The record of how a loaded model's calls were served."""

import itertools
import logging
from typing import Literal, get_args

import msgspec
from msgspec import Struct

CallPath = Literal["optimised", "compiled", "eager"]

_MAX_REASONS = 100
_log = logging.getLogger("kopt")
_log.addHandler(logging.NullHandler())


class Status(Struct, frozen=True):
    """`applied` holds the ids of the replacements compiled in so far, and `calls` counts calls by path.

    `graphs` counts those that came precompiled and those compiled from source. `not_precompiled` says why a
    bundle's precompiled code did not serve. `replayed` counts the calls that replayed a CUDA graph of kopt's own,
    `replay_bytes` is those graphs' memory, and `not_replayed` says why other calls cannot.
    """

    applied: tuple[str, ...]
    fallbacks: tuple[str, ...]
    calls: dict[str, int]
    sha256: str | None = None
    graphs: dict[str, int] = msgspec.field(default_factory=lambda: {"precompiled": 0, "from_source": 0})
    not_precompiled: tuple[str, ...] = ()
    frozen: bool = False
    replayed: int = 0
    replay_bytes: int = 0
    not_replayed: tuple[str, ...] = ()

    def to_json(self) -> str:
        """One line. Later releases may add fields, and keep these."""
        return msgspec.json.encode(self).decode()


class CallCounts:
    """`next` on a counter is one step that no other thread can interrupt, which `+= 1` is not."""

    def __init__(self) -> None:
        self.counters = {path: itertools.count() for path in get_args(CallPath)}

    def read(self) -> dict[str, int]:
        """A counter shows its value only as text."""
        return {path: int(repr(counter).removeprefix("count(")[:-1]) for path, counter in self.counters.items()}


def add_reason(reasons: dict[str, None], reason: str) -> bool:
    """Keeps and logs a reason that is new, up to a limit. Says whether it did."""
    if is_new := reason not in reasons and len(reasons) < _MAX_REASONS:
        reasons[reason] = None
        _log.warning("%s", reason)
    return is_new
