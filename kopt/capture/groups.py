"""A model's calls in groups, each of which one compiled function serves. Every form of `inputs` ends here."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from msgspec import structs

from kopt.bundle.schema import Argument, Mode
from kopt.bundle.sizes import Sizes, covered_sizes, precedence, samples
from kopt.capture.dynamic_shapes import range_from_shapes
from kopt.capture.followers import with_followers
from kopt.capture.inferred_ranges import NoRange, families, infer_ranges
from kopt.capture.listing import inner_numbers, listed_arguments, unread_numbers
from kopt.capture.recording import MOST_KINDS, Kind
from kopt.capture.runs import can_run, isolated, user_context
from kopt.capture.schema import Range, Settings
from kopt.capture.widening import widened
from kopt.errors import SpecError
from kopt.runtime.examples import current_mode, in_mode
from kopt.runtime.ranges import CallRange
from kopt.runtime.resizing import resized
from kopt.runtime.signature import arguments_of
from kopt.spec import Call, Spec


@dataclass
class Group:
    """Calls of one entry point. `spec` has the module that they call, and their context.

    They are traced and gated at `points`. A workload's also has the `kind` that was recorded.
    """

    spec: Spec
    range: Range
    mode: Mode
    points: list[tuple[Sizes, Call]] = field(default_factory=list)
    kind: Kind | None = None

    @functools.cached_property
    def call_range(self) -> CallRange | None:
        return CallRange(self.range.arguments, self.range.bounds) if self.range.bounds else None

    @functools.cached_property
    def recorded(self) -> list[tuple[Sizes, Call]]:
        """The kept calls that lie in the range, from the smallest to the largest."""
        found = ((_sizes(self.range, call), call) for call in (self.kind.calls if self.kind else ()))
        return [(sizes, call) for sizes, call in found if sizes is not None]

    def calls_at(self, sizes: Sizes, runs: "Runs") -> Iterator[Call]:
        """Recorded calls at these sizes, where the model takes them. The nearest that need no cutting come first."""

        def distance(known: tuple[Sizes, Call]) -> tuple[bool, float]:
            ratios = [known[0][name] / size for name, size in sizes.items()]
            return any(ratio > 1 for ratio in ratios), sum(abs(math.log(ratio)) for ratio in ratios)

        for own, call in sorted(self.recorded, key=distance):
            if own == sizes:
                yield call
            elif runs(self.spec, made := resized(call, self.range.arguments, sizes)):
                yield made


Runs = Callable[[Spec, Call], bool]


class Grouper:
    """`notes` say where calls could not share a range."""

    def __init__(self, spec: Spec, settings: Settings, device: torch.device) -> None:
        self._spec, self._known = spec, settings.ranges
        self.runs: Runs = functools.partial(can_run, seed=settings.seed, device=device)
        self.notes: list[str] = []
        self._isolated = functools.partial(isolated, seed=settings.seed, device=device)
        self._fixed = 0

    def of_examples(self, calls: Sequence[Call]) -> list[Group]:
        """Each example is a group, with its own shapes unless `dynamic_shapes` or a bundle gives it a range."""
        with user_context(self._spec):
            mode = current_mode()
        groups = [Group(self._spec, self._range_of_example(call), mode) for call in calls]
        for group, call in zip(groups, calls, strict=True):
            group.points = list(group.call_range.spread(call)) if group.call_range else [({}, call)]
        return groups

    def of_workload(self, kinds: Sequence[Kind]) -> list[Group]:
        if self._known:  # a call that none of the bundle's covers is a miss, which gate 3 reports
            pairs = [(kind, found) for kind in kinds for found in self._known if found.entry == kind.entry]
            return [group for pair in pairs if (group := self._group(*pair)).points]
        if self._known is not None:  # `explain` and `check` look at one size
            return [self._fixed_group(x, listed_arguments(x.calls[len(x.calls) // 2], scalars=False)) for x in kinds]
        for kind in kinds:
            if numbers := inner_numbers(call := kind.calls[0], kind.first):
                with user_context(spec := _spec_of(kind)), self._isolated(spec, call):
                    kind.forget(unread_numbers(kind.target, call, numbers))
        inferred, apart = list[tuple[Kind, Range]](), list[Group]()
        for family in families(kinds):
            try:
                inferred += zip(family, infer_ranges(family), strict=True)
            except NoRange as reason:
                apart += [group for kind in family for group in self.one_by_one(kind, str(reason))]
        ranges = [found for _, found in inferred]
        if self._spec.dynamic_shapes is not None:
            ranges = widened(inferred, self._spec.dynamic_shapes, lambda kind, x: self.runs(_spec_of(kind), x))
        return [self._group(kind, found) for (kind, _), found in zip(inferred, ranges, strict=True)] + apart

    def one_by_one(self, kind: Kind, reason: str) -> list[Group]:
        """A group for each recorded size, where they cannot share a range."""
        self._fixed += len(kind.rows)
        subject = f"The calls of {kind.entry or 'the model'} cannot share a range, because {reason}"
        if self._fixed > MOST_KINDS:
            raise SpecError(
                f"{subject}. One by one they are over the limit of {MOST_KINDS} distinct calls. Remove that cause, or "
                "pad the inputs to a few sizes."
            )
        self.notes.append(f"{subject}. So the bundle covers only the sizes that the workload used.")
        return [self._fixed_group(kind, kind.arguments(row)) for row in kind.rows]

    def _range_of_example(self, call: Call) -> Range:
        known = sorted((x for x in self._known or () if not x.entry), key=lambda x: precedence(x.arguments, x.bounds))
        if found := next((one for one in known if _sizes(one, call) is not None), None):
            return found
        if self._known is None and self._spec.dynamic_shapes is not None:
            found = range_from_shapes(self._spec.dynamic_shapes, self._spec.model, call)
        found = found or Range(arguments_of(call.args, call.kwargs), ())
        listed = {argument.path for argument in listed_arguments(call, scalars=False)}
        found = structs.replace(found, arguments=tuple(x for x in found.arguments if x.path in listed))
        return with_followers(found, found.bounds, call, functools.partial(self.runs, self._spec), inner=True)

    def _group(self, kind: Kind, found: Range) -> Group:
        """A corner of the bounds may be no call at all, such as a long prompt in a short cache. It is left out."""
        group = Group(_spec_of(kind), found, kind.mode, kind=kind)
        if group.recorded:
            typical = group.recorded[len(group.recorded) // 2][0]
            for sizes in found.sizes or samples(found.bounds, typical):
                if call := next(group.calls_at(sizes, self.runs), None):
                    group.points.append((sizes, call))
        return group

    def _fixed_group(self, kind: Kind, arguments: tuple[Argument, ...]) -> Group:
        group = Group(_spec_of(kind), Range(arguments, (), kind.entry), kind.mode, kind=kind)
        made = (resized(call, arguments, {}) for call in kind.calls)
        call = group.recorded[0][1] if group.recorded else next((x for x in made if self.runs(group.spec, x)), None)
        return dataclasses.replace(group, points=[({}, call or resized(kind.calls[0], arguments, {}))])


def _sizes(found: Range, call: Call) -> Sizes | None:
    return covered_sizes(found.arguments, found.bounds, arguments_of(call.args, call.kwargs))


def _spec_of(kind: Kind) -> Spec:
    @contextlib.contextmanager
    def context() -> Iterator[None]:
        with in_mode(kind.mode), kind.switches.applied():
            yield

    return Spec(kind.target, kind.calls, context)
