"""The graph of a range as plain data, in which each size that varies carries its formula. Imports no torch."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from msgspec import Struct, structs

from kopt.bundle.sizes import SIZE_PREFIX, Sizes
from kopt.graph.ir import Graph, Node


class Quotient(Struct, frozen=True):
    """top // bottom."""

    top: "Formula"
    bottom: "Formula"


class Term(Struct, frozen=True, array_like=True):
    """A number times named dimensions and quotients."""

    number: int
    factors: tuple[str | Quotient, ...] = ()


# A sum of terms. Equal polynomials are equal tuples, with the term of the highest degree first.
Formula = tuple[Term, ...]
# For each node that varies, the formulas of all its integers; or None if they do not say how it varies.
Formulas = dict[int, tuple[Formula, ...] | None]


def _arithmetic(on_values: Callable[[int, int], int], on_formulas: Callable[[Formula, Formula], Formula]) -> Any:
    """An operator's method, and its reflection."""

    def apply(a: Any, b: Any) -> Any:
        if not (isinstance(a, int) and isinstance(b, int)):
            return NotImplemented
        value, formula = on_values(int(a), int(b)), on_formulas(_formula(a), _formula(b))
        return Size(value, formula) if any(term.factors for term in formula) else value

    return apply, lambda a, b: apply(b, a)


def _formula(value: int) -> Formula:
    return value.formula if isinstance(value, Size) else _sum([Term(int(value))])


def _sum(terms: Iterable[Term]) -> Formula:
    numbers = Counter[tuple[str | Quotient, ...]]()
    for term in terms:
        numbers[tuple(sorted(term.factors, key=str))] += term.number
    ordered = sorted(numbers, key=lambda factors: (len(factors), list(map(str, factors))), reverse=True)
    return tuple(Term(numbers[factors], factors) for factors in ordered if numbers[factors])


def _product(a: Formula, b: Formula) -> Formula:
    return _sum(Term(x.number * y.number, x.factors + y.factors) for x in a for y in b)


def _difference(a: Formula, b: Formula) -> Formula:
    return _sum(a + _product(b, (Term(-1),)))


def _quotient(top: Formula, bottom: Formula) -> Formula:
    """By long division. What does not divide evenly stays a Quotient."""
    whole, rest = [], []
    while top:
        have, need = Counter(top[0].factors), Counter(bottom[0].factors)
        if need <= have and top[0].number % bottom[0].number == 0:
            whole.append(Term(top[0].number // bottom[0].number, tuple((have - need).elements())))
            top = _difference(top, _product((whole[-1],), bottom))
        else:
            rest.append(top[0])
            top = top[1:]
    if rest:
        varies = rest[0].factors or bottom[0].factors
        whole.append(Term(1, (Quotient(tuple(rest), bottom),)) if varies else Term(rest[0].number // bottom[0].number))
    return _sum(whole)


class Size(int):
    """A size that varies. As an int it is its value at the range's upper bounds, so a limit holds for the whole range.

    `+`, `-`, `*`, `//` and `%` carry the formula along, and give a plain int where it cancels. Two sizes are equal only
    if their formulas are, so `size % 8 == 0` holds at every size or is false. As text it is the formula, in the names
    of `run`'s keywords. `int(size)`, true division, `min` and `max` see only the value.
    """

    formula: Formula

    def __new__(cls, value: int, formula: Formula) -> "Size":
        size = super().__new__(cls, value)
        size.formula = formula
        return size

    __add__, __radd__ = _arithmetic(int.__add__, lambda a, b: _sum(a + b))
    __sub__, __rsub__ = _arithmetic(int.__sub__, _difference)
    __mul__, __rmul__ = _arithmetic(int.__mul__, _product)
    __floordiv__, __rfloordiv__ = _arithmetic(int.__floordiv__, _quotient)
    __mod__, __rmod__ = _arithmetic(int.__mod__, lambda a, b: _difference(a, _product(b, _quotient(a, b))))

    def __neg__(self) -> int:
        return 0 - self

    def __pow__(self, power: Any, modulus: Any = None) -> Any:
        return math.prod([self] * power) if isinstance(power, int) and power >= 0 else int(self) ** power

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.formula == other.formula

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.formula)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return _text(self.formula)


@functools.lru_cache(maxsize=1024)
def _text(formula: Formula) -> str:
    """In brackets, unless it is one name or number."""
    terms = []
    for term in formula:
        names = [
            SIZE_PREFIX + x if isinstance(x, str) else f"({_text(x.top)} // {_text(x.bottom)})" for x in term.factors
        ]
        terms.append(names + [str(term.number)] * (term.number != 1 or not names))
    text = " + ".join(map(" * ".join, terms))
    return text if sum(map(len, terms)) == 1 else f"({text})"


def varies(*values: object) -> bool:
    """Whether any of these is a Size, or a tuple or list that holds one."""
    return any(varies(*x) if isinstance(x, tuple | list) else isinstance(x, Size) for x in values)


def node_varies(node: Node) -> bool:
    return varies(_integers(node))


def dimension(name: str, most: int) -> Size:
    return Size(most, (Term(1, (name,)),))


def formulas_of(graph: Graph, samples: Sequence[tuple[Sizes, Graph]]) -> Formulas:
    """Those of a graph that holds Sizes, in a form that can be sent.

    A Size cannot follow all that torch can, such as a minimum or a square root. So each node is checked against the
    graph at each sample's sizes.
    """
    found: Formulas = {}
    unknown_shapes: set[int] = set()
    for number, node in enumerate(graph.nodes):
        formulas = tuple(map(_formula, _integers(node))) if node_varies(node) else ()
        pairs = [(_at(node, formulas, sizes) if formulas else node, fixed.nodes[number]) for sizes, fixed in samples]
        if any(ours.tensor != theirs.tensor for ours, theirs in pairs):
            unknown_shapes.add(number)
        if any(ours != theirs for ours, theirs in pairs) or unknown_shapes.intersection(node.reads()):
            found[number] = None
        elif formulas:
            found[number] = formulas
    return found


def opened(graph: Graph, formulas: Formulas, most: Sizes) -> Graph:
    """The graph with its Sizes, given each dimension's upper bound. A node that has no formulas is left `fixed`."""
    sizes = {name: dimension(name, bound) for name, bound in most.items()}
    nodes = list(graph.nodes)
    for number, own in formulas.items():
        if own is not None:
            nodes[number] = _at(nodes[number], own, sizes)
        elif not nodes[number].is_input:
            nodes[number] = structs.replace(nodes[number], kind="fixed")
    return Graph(tuple(nodes), graph.outputs)


def _value(formula: Formula, sizes: Mapping[str, int]) -> int:
    def factor(x: str | Quotient) -> int:
        return sizes[x] if isinstance(x, str) else _value(x.top, sizes) // _value(x.bottom, sizes)

    return sum(math.prod(map(factor, term.factors), start=term.number) for term in formula)


def _at(node: Node, formulas: Iterable[Formula], sizes: Mapping[str, int]) -> Node:
    values = (_value(formula, sizes) for formula in formulas)
    return _mapped(node, lambda _: next(values))


def _integers(node: Node) -> list[int]:
    found: list[int] = []
    _mapped(node, found.append)
    return found


def _mapped(node: Node, change: Callable[[int], Any]) -> Node:
    """With each integer of its arguments, shape and strides changed."""

    def each(arg: Any) -> Any:
        if isinstance(arg, tuple):
            return tuple(map(each, arg))
        return change(arg) if isinstance(arg, int) and not isinstance(arg, bool) else arg

    tensor = node.tensor and structs.replace(
        node.tensor, shape=each(node.tensor.shape), stride=each(node.tensor.stride)
    )
    kwargs = {name: each(value) for name, value in node.kwargs.items()}
    return structs.replace(node, tensor=tensor, args=each(node.args), kwargs=kwargs)
