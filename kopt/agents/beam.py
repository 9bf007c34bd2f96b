"""Which candidates to keep, and which to plan from next. Pure and deterministic: a tie goes to the earlier entry."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from kopt.gates.candidate import Candidate

_EXPLORATION = 1.4
_IMPROVEMENT = 1.01  # Less is noise.
_PATIENCE = 2
_RECENT = 6
_ENOUGH_HISTORY = 4  # Among three directions, one repeat would already count as a collapse.
_FEW_DIRECTIONS = 2


@dataclass(eq=False)
class Entry:
    """A candidate on the beam. `chain` is 0 for the root."""

    ms: float
    chain: int
    candidate: Candidate
    expansions: int = 0


class Beam:
    """Up to `width` entries, fastest first. An iteration is `expand`, then `advance` with the children that passed."""

    def __init__(self, root: Entry, width: int, plans: int) -> None:
        if width < 1 or plans < 1:
            raise ValueError(f"A beam needs a width and plans of at least 1, not {width} and {plans}.")
        self.entries = [root]
        self._root, self._width, self._plans = root, width, plans
        self._expansions = 0  # Those of entries that have left the beam included.
        self._chains = 0
        self._flat = 0

    @property
    def best(self) -> Entry:
        return self.entries[0]

    @property
    def finished(self) -> bool:
        return self._flat >= _PATIENCE

    def expand(self) -> list[tuple[Entry, int]]:
        """For each of this iteration's plans, its parent and its child's chain. A plan on the root starts a chain."""
        pairs = []
        for _ in range(self._plans):
            parent = max(self.entries, key=self._score)
            parent.expansions += 1
            self._expansions += 1
            self._chains += parent is self._root
            pairs.append((parent, self._chains if parent is self._root else parent.chain))
        return pairs

    def advance(self, children: Sequence[Entry]) -> None:
        """Keeps the best of each chain, then the fastest of the rest. Parents compete, the root as its own chain."""
        before = self.best.ms
        ranked = sorted([*self.entries, *children], key=lambda entry: entry.ms)
        leaders: dict[int, Entry] = {}
        for entry in ranked:
            leaders.setdefault(entry.chain, entry)
        kept = sorted(ranked, key=lambda entry: leaders[entry.chain] is not entry)[: self._width]
        self.entries = [entry for entry in ranked if entry in kept]
        self._flat = 0 if before >= _IMPROVEMENT * self.best.ms else self._flat + 1

    def _score(self, entry: Entry) -> float:
        """The upper confidence bound."""
        bonus = math.sqrt(math.log(max(self._expansions, 1)) / (1 + entry.expansions))
        return self.best.ms / entry.ms + _EXPLORATION * bonus


def has_collapsed(directions: Sequence[str]) -> bool:
    """Whether the latest plans, given oldest first, have collapsed to two directions or one."""
    recent = directions[-_RECENT:]
    return len(recent) >= _ENOUGH_HISTORY and len(set(map(canonical, recent))) <= _FEW_DIRECTIONS


def canonical(direction: str) -> str:
    """Its words in lower case, so that `Larger_Tiles` and `larger tiles.` are one direction."""
    return " ".join(re.findall(r"[^\W_]+", direction.casefold()))
