"""Which candidates to keep, and which to plan from next. Pure and deterministic: a tie goes to the earlier node."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

_EXPLORATION = 1.4
_IMPROVEMENT = 1.01  # Less is noise.
_PATIENCE = 2
_RECENT = 6
_ENOUGH_HISTORY = 4  # Among three directions, one repeat would already count as a collapse.
_FEW_DIRECTIONS = 2


@dataclass(eq=False)
class Node:
    """A candidate. `chain` is 0 for the root, and `directions` holds the plans from the root to it."""

    ms: float
    chain: int
    payload: Any
    directions: tuple[str, ...] = ()
    expansions: int = 0


class Beam:
    """Up to `width` nodes, fastest first. An iteration is `expand`, then `advance` with the children that passed."""

    def __init__(self, root: Node, width: int, plans: int) -> None:
        if width < 1 or plans < 1:
            raise ValueError(f"A beam needs a width and plans of at least 1, not {width} and {plans}.")
        self.nodes = [root]
        self._root, self._width, self._plans = root, width, plans
        self._expansions = 0  # Those of nodes that have left the beam included.
        self._chains = 0
        self._flat = 0

    @property
    def best(self) -> Node:
        return self.nodes[0]

    @property
    def finished(self) -> bool:
        return self._flat >= _PATIENCE

    def expand(self) -> list[tuple[Node, int]]:
        """For each of this iteration's plans, its parent and its child's chain. A plan on the root starts a chain."""
        pairs = []
        for _ in range(self._plans):
            parent = max(self.nodes, key=self._score)
            parent.expansions += 1
            self._expansions += 1
            self._chains += parent is self._root
            pairs.append((parent, self._chains if parent is self._root else parent.chain))
        return pairs

    def advance(self, children: Sequence[Node]) -> None:
        """Keeps the best of each chain, then the fastest of the rest. Parents compete, the root as its own chain."""
        before = self.best.ms
        ranked = sorted([*self.nodes, *children], key=lambda node: node.ms)
        leaders: dict[int, Node] = {}
        for node in ranked:
            leaders.setdefault(node.chain, node)
        kept = sorted(ranked, key=lambda node: leaders[node.chain] is not node)[: self._width]
        self.nodes = [node for node in ranked if node in kept]
        self._flat = 0 if before >= _IMPROVEMENT * self.best.ms else self._flat + 1

    def _score(self, node: Node) -> float:
        """The upper confidence bound."""
        bonus = math.sqrt(math.log(max(self._expansions, 1)) / (1 + node.expansions))
        return self.best.ms / node.ms + _EXPLORATION * bonus


def meltdown(directions: Sequence[str]) -> bool:
    """Whether the latest plans, given oldest first, have collapsed to two directions or one."""
    recent = directions[-_RECENT:]
    return len(recent) >= _ENOUGH_HISTORY and len(set(map(normalise, recent))) <= _FEW_DIRECTIONS


def normalise(direction: str) -> str:
    """Its words in lower case, so that `Larger_Tiles` and `larger tiles.` are one direction."""
    return " ".join(re.findall(r"[^\W_]+", direction.casefold()))
