"""Why a call is not among those that a bundle covers, in one line."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kopt.bundle.calls import is_mask
from kopt.bundle.schema import Argument, Bound, TensorType
from kopt.bundle.sizes import Sizes, evaluate, facts_of, named_sizes, unlisted

Pattern = tuple[Sequence[Argument], Sequence[Bound]]


class _Difference(NamedTuple):
    """`of_size` is false where no range could cover both. `topic` is the same for all layers of a cache."""

    of_size: bool
    argument: Argument
    text: str
    topic: str = ""


def difference(patterns: Sequence[Pattern], call: Sequence[Argument], order: Sequence[str] = ()) -> str:
    """What keeps the call from the nearest pattern. `order` has the arguments' names as the caller gave them."""

    def distance(found: list[_Difference]) -> tuple[int, int]:
        topics = {(one.of_size, one.topic or re.sub(r"\.\d+", "", one.argument.path)) for one in found}
        return sum(not of_size for of_size, _ in topics), len(topics)

    def prominence(one: _Difference) -> tuple[bool, bool, bool, int]:
        name = one.argument.path.partition(".")[0]
        place = order.index(name) if name in order else len(order)
        return one.of_size, is_mask(one.argument.path), one.argument.inner, place

    nearest = min((list(_differences(*pattern, call)) for pattern in patterns), key=distance)
    first = min(nearest, key=prominence)
    return f"{name_of(first.argument.path)}: {first.text}"


def name_of(path: str) -> str:
    return f"argument {path}" if path[:1].isdigit() else path


def _differences(
    pattern: Sequence[Argument], bounds: Sequence[Bound], call: Sequence[Argument]
) -> Iterator[_Difference]:
    given = {one.path: one for one in call}
    for extra in unlisted(pattern, call):
        yield _Difference(False, extra, "the bundle's calls do not have it")
    alike = []
    for wanted in pattern:
        if (found := given.get(wanted.path)) is None:
            yield _Difference(False, wanted, "it is missing, and the bundle's calls have it")
        elif (facts := facts_of(wanted, found)) is None:
            yield _Difference(False, wanted, _other_kind(wanted, found))
        else:
            alike.append((wanted, found, facts))
    sizes = named_sizes(fact for _, _, facts in alike for fact in facts)
    if all(bound.name in sizes for bound in bounds):
        for wanted, found, facts in alike:
            yield from _other_sizes(wanted, named_sizes(facts), bounds)
            if any(evaluate(expression, sizes) != value for expression, value in facts):
                yield _Difference(True, wanted, _other_layout(wanted, found, sizes))


def _other_sizes(wanted: Argument, own: Sizes, bounds: Sequence[Bound]) -> Iterator[_Difference]:
    for bound in (bound for bound in bounds if bound.name in own):
        if (size := own[bound.name]) > bound.max:
            yield _Difference(True, wanted, f"{bound.name} {size} is over the bundle's {bound.max}", bound.name)
        elif size < bound.min:
            yield _Difference(True, wanted, f"{bound.name} {size} is under the bundle's {bound.min}", bound.name)


def _other_kind(wanted: Argument, found: Argument) -> str:
    if (a := wanted.tensor) and (b := found.tensor):
        if a.dtype != b.dtype:
            return f"dtype {b.dtype} is not the bundle's {a.dtype}"
        return f"device {b.device} is not the bundle's {a.device}" if a.device != b.device else _other_shape(a, b)
    theirs, ours = ("a tensor" if one.tensor else one.value or "a whole number" for one in (found, wanted))
    if theirs.startswith("str:") and ours.startswith("str:"):
        return "its text is not the build's"
    theirs, ours = ("a string" if text.startswith("str:") else text for text in (theirs, ours))
    return f"it is {theirs}, and the bundle's is {ours}"


def _other_layout(wanted: Argument, found: Argument, sizes: Sizes) -> str:
    if not ((a := wanted.tensor) and (b := found.tensor)):
        return f"{found.value} is not the bundle's {wanted.size}"
    if tuple(evaluate(size, sizes) for size in a.shape) != b.shape:
        return _other_shape(a, b)
    return f"strides {_listed(b.stride)} are not the bundle's {_listed(a.stride)}"


def _other_shape(wanted: TensorType, found: TensorType) -> str:
    return f"shape {_listed(found.shape)} is not the bundle's {_listed(wanted.shape)}"


def _listed(sizes: Sequence[int | str]) -> str:
    return f"[{', '.join(map(str, sizes))}]"
