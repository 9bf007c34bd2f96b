"""Patterns: trees of ops, written as the expression that they match.

SCALED = Op("mul", Op("relu", Value("x")), Number("scale"), commutative=True)
for match in SCALED.find(graph):
    match["x"], match["scale"], match.nodes
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct

from kopt.graph.ir import Arg, Ref
from kopt.graph.open_sizes import varies
from kopt.rules.matching import RuleGraph

Condition = Callable[[RuleGraph, int], object]


class Match(Struct, frozen=True):
    """What the pattern's names stand for, and the ops that it matched: operands first, and the root last."""

    named: dict[str, Any] = {}
    nodes: tuple[int, ...] = ()

    def __getitem__(self, name: str) -> Any:
        """A node's number, or a plain argument. None if that part of the pattern was not taken."""
        return self.named.get(name)

    @property
    def root(self) -> int:
        return self.nodes[-1]


class Pattern:
    """A name that occurs twice in a pattern must stand for the same thing."""

    depth = 0

    def at(self, graph: RuleGraph, number: int, **given: int) -> Match | None:
        """The match whose root is this node. `given` says beforehand what some names stand for."""
        return next(self.matches(graph, Ref(number), Match(given)), None)

    def find(self, graph: RuleGraph) -> Iterator[Match]:
        """Every match whose root depends on data, in the graph's order."""
        return filter(None, (self.at(graph, number) for number in graph.of_data()))

    def after(self, graph: RuleGraph, x: int) -> Match | None:
        """The first match that is all that reads this node, which the pattern must call `x`."""
        root: int | None = x
        for _ in range(self.depth):
            if (
                root is not None
                and (root := graph.only_user(root)) is not None
                and (match := self.at(graph, root, x=x))
            ):
                return match
        return None

    def matches(self, graph: RuleGraph, arg: Arg, match: Match) -> Iterator[Match]:
        """Each way to extend `match` over this argument."""
        raise NotImplementedError


class Value(Pattern):
    """Any tensor, or any for which `where` holds. The match ends there."""

    def __init__(self, name: str = "", where: Condition | None = None) -> None:
        self.name, self.where = name, where

    def matches(self, graph: RuleGraph, arg: Arg, match: Match) -> Iterator[Match]:
        if isinstance(arg, Ref) and graph.nodes[arg.node].tensor and (not self.where or self.where(graph, arg.node)):
            yield from _named(match, self.name, arg.node)


class Weight(Value):
    """A tensor that depends on weights alone."""

    def __init__(self, name: str = "") -> None:
        super().__init__(name, RuleGraph.are_weights)


class Number(Pattern):
    """A Python number that is the same across a range."""

    def __init__(self, name: str = "") -> None:
        self.name = name

    def matches(self, graph: RuleGraph, arg: Arg, match: Match) -> Iterator[Match]:
        if isinstance(arg, int | float) and not varies(arg):
            yield from _named(match, self.name, arg)


class Argument(Number):
    """Any argument, as the graph holds it."""

    def matches(self, graph: RuleGraph, arg: Arg, match: Match) -> Iterator[Match]:
        return _named(match, self.name, arg)


class Either(Pattern):
    """The first of several patterns or plain values that fits."""

    def __init__(self, *choices: Pattern | Arg) -> None:
        self.choices, self.depth = choices, _depth(choices)

    def matches(self, graph: RuleGraph, arg: Arg, match: Match) -> Iterator[Match]:
        return itertools.chain.from_iterable(_each(graph, [choice], [arg], match) for choice in self.choices)


class Several(Pattern):
    """A list of exactly these, such as the parts of a `cat`."""

    def __init__(self, *items: Pattern | Arg) -> None:
        self.items, self.depth = items, _depth(items)

    def matches(self, graph: RuleGraph, arg: Arg, match: Match) -> Iterator[Match]:
        if isinstance(arg, tuple) and len(arg) == len(self.items):
            yield from _each(graph, self.items, arg, match)


class Op(Pattern):
    """One of `ops`, each named in full, as `aten.mul.Tensor`, or for all its overloads, as `mul`.

    `args` are patterns or plain values for its first arguments. `keywords`, if given, are exactly those that differ
    from their defaults. A `private` op's result has no other user.
    """

    def __init__(
        self,
        ops: str | Collection[str],
        *args: Pattern | Arg,
        name: str = "",
        keywords: Mapping[str, Arg] | None = None,
        commutative: bool = False,
        private: bool = False,
        where: Condition | None = None,
    ) -> None:
        self.ops, self.args, self.name = {ops} if isinstance(ops, str) else set(ops), args, name
        self.keywords, self.commutative, self.private, self.where = keywords, commutative, private, where
        self.depth = 1 + _depth(args)

    def matches(self, graph: RuleGraph, arg: Arg, match: Match) -> Iterator[Match]:
        if not isinstance(arg, Ref) or not self._fits(graph, arg.node):
            return
        given = graph.nodes[arg.node].args
        for args in (given, given[::-1]) if self.commutative else (given,):
            for found in _each(graph, self.args, args, match):
                yield from _named(Match(found.named, (*found.nodes, arg.node)), self.name, arg.node)

    def _fits(self, graph: RuleGraph, number: int) -> bool:
        node = graph.nodes[number]
        if node.kind == "fixed" or (node.op not in self.ops and node.name not in self.ops):
            return False
        if self.keywords not in (None, node.kwargs) or (self.private and graph.only_user(number) is None):
            return False
        return len(node.args) >= len(self.args) and bool(not self.where or self.where(graph, number))


def first_result(op: Pattern) -> Op:
    """Of an op that has several."""
    return Op("getitem", op, 0)


def _each(graph: RuleGraph, patterns: Sequence[Pattern | Arg], args: Sequence[Arg], match: Match) -> Iterator[Match]:
    if not patterns:
        yield match
    elif isinstance(patterns[0], Pattern):
        for found in patterns[0].matches(graph, args[0], match):
            yield from _each(graph, patterns[1:], args[1:], found)
    elif patterns[0] == args[0]:
        yield from _each(graph, patterns[1:], args[1:], match)


def _named(match: Match, name: str, value: Any) -> Iterator[Match]:
    if not name:
        yield match
    elif match.named.get(name, value) == value:
        yield Match(match.named | {name: value}, match.nodes)


def _depth(patterns: Sequence[Pattern | Arg]) -> int:
    return max((pattern.depth for pattern in patterns if isinstance(pattern, Pattern)), default=0)
