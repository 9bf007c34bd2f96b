"""How often each direction has worked, across builds. docs/memory.md specifies the file."""

import contextlib
import fcntl
import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from kopt.agents.beam import canonical
from kopt.agents.files import replace_file
from kopt.errors import KoptError, ResourceError

FORMAT = 1
MAX_STRATEGIES = 500
MAX_SEEN = 20_000

_MAX_DIRECTION = 120
_AVOID_PERCENT = 30
_AVOID_ATTEMPTS = 3


class TrackerError(KoptError):
    """The file is damaged or of a newer format. It is left as it is."""


class Outcome(Struct, frozen=True):
    """One attempt. `id` must be the same when a build is replayed, and differ between attempts."""

    id: str
    kind: str
    direction: str
    success: bool


class Tally(Struct, frozen=True):
    kind: str
    direction: str
    successes: Annotated[int, Meta(ge=0)]
    attempts: Annotated[int, Meta(ge=1)]

    def __post_init__(self) -> None:
        if self.successes > self.attempts:
            raise ValueError(f"{self.successes} successes in {self.attempts} attempts")


class Strategy(Struct, frozen=True):
    direction: str
    successes: int
    attempts: int
    avoid: bool


class Counts(Struct, frozen=True):
    """The counts at one moment."""

    tallies: tuple[Tally, ...] = ()

    def strategies(self, kind: str) -> list[Strategy]:
        """Those tried on this kind of region: the highest rate of success first, and then the most tried."""
        found = [
            Strategy(tally.direction, tally.successes, tally.attempts, _avoid(tally))
            for tally in self.tallies
            if tally.kind == kind
        ]
        return sorted(found, key=lambda s: (-s.successes / s.attempts, -s.attempts, s.direction))


class _Header(Struct, frozen=True):
    format: Annotated[int, Meta(ge=1)]


class _Content(Struct, frozen=True):
    strategies: tuple[Tally, ...]
    seen: tuple[str, ...]


def default_path() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "kopt", "memory.json")


def read_tracker(path: str | os.PathLike[str]) -> Counts:
    """A missing file is an empty one. No lock is needed, as the file is only ever replaced whole."""
    return Counts(msgspec.convert(_read(Path(path)), _Content).strategies)


def record(path: str | os.PathLike[str], outcomes: Sequence[Outcome]) -> None:
    """Counts the outcomes whose ids are new."""
    if not outcomes:
        return
    target = Path(os.path.realpath(path))  # so that builds which reach it through links share one lock
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with _locked(target):
            document = _read(target)
            if _count(document, outcomes):
                data = msgspec.json.format(msgspec.json.encode(document), indent=1) + b"\n"
                # Only the lock's holder writes the temporary file, so killed builds leave one at most.
                replace_file(target, data, Path(f"{target}.tmp"))
    except OSError as error:
        raise ResourceError(
            f"Could not update the memory in {path}: {error.strerror}. "
            "Set XDG_CACHE_HOME to a writable folder, or build with --no-memory."
        ) from None


def _avoid(tally: Tally) -> bool:
    return tally.attempts >= _AVOID_ATTEMPTS and 100 * tally.successes < _AVOID_PERCENT * tally.attempts


def _read(path: Path) -> dict[str, Any]:
    """The checked file as plain data, which keeps the fields that a later release may have added."""
    try:
        document = msgspec.json.decode(path.read_bytes())
        if (found := msgspec.convert(document, _Header).format) > FORMAT:
            raise TrackerError(
                f"The memory in {path} has format {found}, and this kopt reads up to {FORMAT}. "
                "Upgrade kopt, or build with --no-memory."
            )
        msgspec.convert(document, _Content)
    except (FileNotFoundError, NotADirectoryError):
        return {"format": FORMAT, "strategies": [], "seen": []}
    except OSError as error:
        raise TrackerError(
            f"Could not read the memory in {path}: {error.strerror}. Check its permissions, or build with --no-memory."
        ) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise TrackerError(
            f"The memory in {path} is damaged: {error}. Delete it to start afresh, or build with --no-memory."
        ) from None
    return document


def _count(document: dict[str, Any], outcomes: Sequence[Outcome]) -> bool:
    """Whether anything was new. Both lists keep the latest last, and lose the oldest."""
    seen = dict.fromkeys(document["seen"])
    entries = {(entry["kind"], entry["direction"]): entry for entry in document["strategies"]}
    known = len(seen)
    for outcome in outcomes:
        digest = hashlib.sha256(outcome.id.encode()).hexdigest()[:16]
        direction = canonical(outcome.direction)[:_MAX_DIRECTION].rstrip()
        if digest in seen or not direction:
            continue
        seen[digest] = None
        key = (outcome.kind, direction)
        entry = entries.pop(key, {"kind": outcome.kind, "direction": direction, "successes": 0, "attempts": 0})
        entries[key] = entry | {"successes": entry["successes"] + outcome.success, "attempts": entry["attempts"] + 1}
    document["strategies"], document["seen"] = list(entries.values())[-MAX_STRATEGIES:], list(seen)[-MAX_SEEN:]
    return len(seen) > known


@contextlib.contextmanager
def _locked(target: Path) -> Iterator[None]:
    """The lock is a file apart, because the memory itself is replaced."""
    with open(f"{target}.lock", "ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough while a forked child has a copy.
