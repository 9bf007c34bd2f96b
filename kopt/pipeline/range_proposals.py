"""Rules' proposals for a whole range of sizes.

A rule writes for fixed sizes. It is asked at a few odd sizes near the upper bounds, and each number in `run` that
follows them becomes a formula. This only makes candidates: the gates judge them across the range.
"""

import ast
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec import structs

from kopt.bundle.parsing import parsed
from kopt.bundle.schema import Environment
from kopt.bundle.sizes import SIZE_PREFIX, Sizes
from kopt.capture.schema import Sample
from kopt.graph.regions import Cutter
from kopt.rules import matches, unbeaten
from kopt.rules.proposal import Proposal

_NUMBER = re.compile(r"(?<![\w.])(\d+)(?![\w.])")
_NOT_CODE = re.compile(r'\A""".*?"""|^CONFIGS = \[$.*?^\]$', re.DOTALL | re.MULTILINE)


def general_proposals(
    probes: Sequence[Sample], example: Sizes, environment: Environment, faults: set[str] | None = None
) -> Iterator[Proposal]:
    """The first probe is the base, and each other differs from it in one dimension."""
    # Only what holds for the range can outdo another.
    return unbeaten(list(_generalised(probes, example, environment, faults)))


def _generalised(
    probes: Sequence[Sample], example: Sizes, environment: Environment, faults: set[str] | None
) -> Iterator[Proposal]:
    base, *others = (_by_place(matches(Cutter(probe.graph), environment, faults)) for probe in probes)
    for place, proposal in base.items():
        if all(place in found for found in others):
            sources = [found[place].source for found in (base, *others)]
            if source := generalise(sources, [probe.sizes for probe in probes], example):
                summary = f"{proposal.summary}, and at other sizes"
                yield structs.replace(proposal, source=source, summary=summary)


def generalise(sources: Sequence[str], points: Sequence[Sizes], example: Sizes) -> str | None:
    """The first source, with `run` taking the sizes. None if the sources differ in more than its numbers."""
    heads, runs = zip(*map(_parted, sources), strict=True)
    pieces = [_NUMBER.split(run) for run in runs]
    if len({_NOT_CODE.sub("", head) for head in heads}) > 1 or len({tuple(split[::2]) for split in pieces}) > 1:
        return None
    written = list(pieces[0])
    for at in range(1, len(written), 2):
        if (formula := _formula([int(split[at]) for split in pieces], points)) is None:
            return None
        written[at] = formula
    run = parsed("".join(written)).body[0]
    assert isinstance(run, ast.FunctionDef)
    for name, size in example.items():
        run.args.kwonlyargs.append(ast.arg(SIZE_PREFIX + name))
        run.args.kw_defaults.append(ast.Constant(size))
    return f"{heads[0]}{ast.unparse(run)}\n"


def _by_place(proposals: Sequence[Proposal]) -> dict[object, Proposal]:
    seen, found = Counter[object](), dict[object, Proposal]()
    for proposal in proposals:
        seen[key := (proposal.rule, proposal.site)] += 1
        found[key, seen[key]] = proposal
    return found


def _parted(source: str) -> tuple[str, str]:
    head, keyword, rest = source.rpartition("def run(")
    return head, keyword + rest


def _formula(values: Sequence[int], points: Sequence[Sizes]) -> str | None:
    """A multiple of a product of sizes, or a linear function of one, that gives each value at its point."""
    if len(set(values)) == 1:
        return str(values[0])
    base, powers = points[0], dict[str, int]()
    for value, point in zip(values[1:], points[1:], strict=True):
        name = next(name for name in base if point[name] != base[name])
        if value != values[0]:
            fits = (n for n in (1, 2, 3) if value * base[name] ** n == values[0] * point[name] ** n)
            powers[name] = next(fits, 1)
    products = [math.prod(point[name] ** power for name, power in powers.items()) for point in points]
    other = next(i for i, value in enumerate(values) if value != values[0])
    factor = (values[other] - values[0]) // (products[other] - products[0])
    offset = values[0] - factor * products[0]
    if any(value != factor * product + offset for value, product in zip(values, products, strict=True)):
        return None
    names = [SIZE_PREFIX + name for name, power in powers.items() for _ in range(power)]
    return f"({' * '.join([str(factor)] * (factor != 1) + names)}{f' + {offset}' * bool(offset)})"
