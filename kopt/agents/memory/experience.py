"""What a planner can recall: this build's experiences, earlier builds' counts, and the shipped guidelines."""

import functools
from collections import deque

from msgspec import Struct

from kopt.agents.beam import canonical
from kopt.agents.memory.tracker import Counts, Strategy
from kopt.agents.prompting import prompt_file
from kopt.graph.ir import Graph, Node

KINDS = ("matmul", "convolution", "attention", "reduction", "pointwise")

_GAIN = 1.05
_LOSS = 1.20
_CAPACITY = 8
_LINE_LIMIT = 320
_FILLER = frozenset(canonical("a an and are as at be by for from how in is it of on or that the this to with").split())
_MATMULS = {"mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "linear", "matmul"}
# Words of an op's name, such as `norm` in `native_layer_norm`.
_REDUCING = {"sum", "nansum", "mean", "prod", "var", "std", "max", "min", "amax", "amin", "aminmax", "argmax", "argmin"}
_REDUCING |= {"any", "all", "norm", "softmax", "logsumexp", "median", "sort", "topk", "pool2d", "pool3d", "loss"}
_REDUCING |= {"cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"}


class Experience(Struct, frozen=True):
    """What one plan did. `speedup` is over the candidate that it started from."""

    kind: str
    direction: str
    speedup: float
    lesson: str


def worth_keeping(speedup: float) -> bool:
    return speedup >= _GAIN or speedup <= 1 / _LOSS


class Queue:
    """The latest experiences worth keeping, oldest first: for each direction, one gain and one loss at most."""

    def __init__(self) -> None:
        self.items: deque[Experience] = deque(maxlen=_CAPACITY)

    def add(self, experience: Experience) -> bool:
        """Whether it was kept. It displaces its duplicate only if its effect is the larger."""
        if not worth_keeping(experience.speedup):
            return False
        for item in self.items:
            if _identity(item) == _identity(experience):
                if abs(experience.speedup - 1) <= abs(item.speedup - 1):
                    return False
                self.items.remove(item)
                break
        self.items.append(experience)
        return True


def search(query: str, kind: str, queue: Queue, counts: Counts, limit: int = 5) -> list[str]:
    """The lines that share the most words with the query. On a tie, this build comes first and guidelines last."""
    experiences = sorted(reversed(queue.items), key=lambda item: item.kind != kind)
    entries = [(f"{item.direction} {item.lesson}", _experience_line(item)) for item in experiences]
    entries += [(strategy.direction, _strategy_line(strategy)) for strategy in counts.strategies(kind)]
    entries += [(text, f"Guideline: {text}") for text in guidelines(kind)]
    wanted = _words(query)
    scored = [(shared, line) for text, line in entries if (shared := len(wanted & _words(text)))]
    return [_short(line) for _, line in sorted(scored, key=lambda pair: -pair[0])[:limit]]


def overview(kind: str, queue: Queue, counts: Counts) -> list[str]:
    """What every planner is told: this region's experiences, the best and the worst directions, and the guidelines."""
    strategies = counts.strategies(kind)
    best = [strategy for strategy in strategies if strategy.successes and not strategy.avoid][:4]
    worst = [strategy for strategy in strategies if strategy.avoid][-4:]
    lines = [*map(_experience_line, queue.items), *map(_strategy_line, (*best, *worst))]
    return [_short(line) for line in (*lines, *(f"Guideline: {text}" for text in guidelines(kind)))]


def guidelines(kind: str) -> list[str]:
    return list(_shipped().get(kind, ()))


def kind_of(graph: Graph) -> str:
    """The kind of a region's heaviest op. Work on weights alone does not count, as `prepare` does it once."""
    constant = graph.weight_only()
    nodes = [node for i, node in enumerate(graph.nodes) if i not in constant and not node.is_input]
    kinds = [_kind(node) for node in nodes]
    # Attention that is written out: a softmax between two products.
    for i, node in enumerate(nodes):
        if node.name.endswith("_softmax") and "log" not in node.name and "matmul" in {*kinds[:i]} & {*kinds[i:]}:
            return "attention"
    return next((kind for kind in ("attention", "convolution", "matmul", "reduction") if kind in kinds), "pointwise")


def _kind(node: Node) -> str:
    words = set(node.name.split("_"))
    if "attention" in words:
        return "attention"
    if "convolution" in words:
        return "convolution"
    if words & _MATMULS:
        return "matmul"
    if "batch_norm" in node.name and not any(arg is True for arg in node.args):
        return "pointwise"  # Its one flag is `training`. With running statistics, it only scales and shifts.
    return "reduction" if node.kind == "compute" and words & _REDUCING else "pointwise"


@functools.cache
def _shipped() -> dict[str, tuple[str, ...]]:
    sections = (section.splitlines() for section in prompt_file("guidelines").split("\n## ")[1:])
    return {title.strip(): tuple(line[2:] for line in lines if line.startswith("- ")) for title, *lines in sections}


def _identity(experience: Experience) -> tuple[str, bool]:
    return canonical(experience.direction), experience.speedup > 1


def _words(text: str) -> set[str]:
    return {word.removesuffix("s") for word in canonical(text).split() if word not in _FILLER}


def _experience_line(item: Experience) -> str:
    verdict = "helped" if item.speedup > 1 else "hurt"
    return f"This build, {item.kind}: {item.direction} {verdict} ({item.speedup:.2f}x). {item.lesson}"


def _strategy_line(strategy: Strategy) -> str:
    prefix = "AVOID" if strategy.avoid else "Earlier builds"
    return f"{prefix}: {strategy.direction} helped in {strategy.successes} of {strategy.attempts} attempts."


def _short(line: str) -> str:
    line = " ".join(line.split())
    return line if len(line) <= _LINE_LIMIT else f"{line[: _LINE_LIMIT - 3]}..."
