"""The record of how a loaded model's calls were served."""

import itertools
import logging
import warnings

import msgspec
from msgspec import Struct

from kopt.errors import FallbackWarning

_MAX_REASONS = 100
_log = logging.getLogger("kopt")


class Status(Struct, frozen=True):
    """`applied` holds the ids of the replacements compiled in so far, and `calls` counts calls by path.

    `graphs` counts those that came precompiled and those compiled from source. `not_precompiled` says why a
    bundle's precompiled code did not serve.
    """

    applied: tuple[str, ...]
    fallbacks: tuple[str, ...]
    calls: dict[str, int]
    sha256: str | None = None
    graphs: dict[str, int] = msgspec.field(default_factory=lambda: {"precompiled": 0, "from_source": 0})
    not_precompiled: tuple[str, ...] = ()
    frozen: bool = False

    def to_json(self) -> str:
        """One line. Later releases may add fields, and keep these."""
        return msgspec.json.encode(self).decode()


class Tally:
    """Counts calls by path, and collects the reasons for falling back."""

    def __init__(self) -> None:
        # `next` on a count is one step that no other thread can interrupt, which `+= 1` is not.
        self.counts = {path: itertools.count() for path in ("optimised", "compiled", "eager")}
        self.fallbacks: dict[str, None] = {}

    @property
    def calls(self) -> dict[str, int]:
        """A count shows its value only as text."""
        return {path: int(repr(count).removeprefix("count(")[:-1]) for path, count in self.counts.items()}

    def report(self, reason: str) -> None:
        """Records a fallback. Only the first is a warning; `status` and the log have them all."""
        if reason not in self.fallbacks and len(self.fallbacks) < _MAX_REASONS:
            self.fallbacks[reason] = None
            _log.warning("%s", reason)
            if len(self.fallbacks) == 1:
                warnings.warn(f"{reason} kopt.status() lists further fallbacks.", FallbackWarning, stacklevel=2)
