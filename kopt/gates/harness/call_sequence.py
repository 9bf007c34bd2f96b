"""Calls of a model in a row, between which it keeps its state, and how many of them it can take."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kopt._torch.serving.ops import tree_leaves, tree_map_only
from kopt.capture.index_checks import IndexChecker
from kopt.capture.writes import probe
from kopt.graph import tensors
from kopt.runtime.snapshot import Reachable, Snapshot
from kopt.spec import Call


@dataclass(frozen=True)
class CallSequence:
    """The example call, and then the same with other tensors in the places of its own. `given` are each call's."""

    example: Call
    given: Sequence[Sequence[Tensor]]

    @classmethod
    def single(cls, call: Call) -> "CallSequence":
        arguments = tree_leaves((call.args, call.kwargs))
        return cls(call, [_distinct([x for x in arguments if isinstance(x, Tensor) and not tensors.is_opaque(x)])])

    def __len__(self) -> int:
        return len(self.given)

    @functools.cached_property
    def inputs(self) -> list[Tensor]:
        """Each tensor once, the first call's first. One that several calls share carries its state along."""
        return _distinct([x for own in self.given for x in own])

    def first(self, count: int) -> "CallSequence":
        return replace(self, given=self.given[:count])

    def made_with(self, inputs: Sequence[Tensor]) -> list[Call]:
        """The calls, with these in the places of `self.inputs`."""
        values = dict(zip(map(id, self.inputs), inputs, strict=True))
        return [self._swapped([values[id(x)] for x in own]) for own in self.given]

    def snapshot(
        self, model: Any, first: Call, inputs: Sequence[Tensor], written: Collection[str] | None = None
    ) -> Snapshot:
        """Of the model, the `first` of the calls that are made with these inputs, and the tensors of the later ones."""
        later = {"of later calls": list(inputs[len(self.given[0]) :])}
        return Snapshot(model, Call(*first.args, **first.kwargs, **later), written)

    def _swapped(self, values: Sequence[Tensor]) -> Call:
        swaps = {id(old): new for old, new in zip(self.given[0], values, strict=True) if old is not new}
        if not swaps:
            return self.example
        arguments = self.example.args, self.example.kwargs
        args, kwargs = tree_map_only(Tensor, lambda x: swaps.get(id(x), x), arguments)
        return Call(*args, **kwargs)


def usable_calls(model: Callable[..., Any], calls: CallSequence) -> tuple[CallSequence, set[str]]:
    """Those of the calls that the model can take in a row, and the tensors that it writes or rebinds on the way.

    They end where it raises or might index out of bounds. They also end where it has changed the shapes of its
    arguments, as with a cache that grows, since the next would no longer be the call that the bundle is for.
    """
    indices, done = IndexChecker(), 0

    def shapes() -> dict[str, torch.Size]:
        return {name: x.shape for name, x in Reachable(None, calls.example).tensors.items()}

    def run() -> None:
        nonlocal done
        start = shapes()

        def checked(*args: Any, **kwargs: Any) -> None:
            if shapes() != start:
                raise ValueError("The arguments have other shapes now.")
            model(*args, **kwargs)
            indices.past_first_call = True

        with indices.checking():
            done = count_completed(checked, calls)

    written = probe(calls.snapshot(model, calls.example, calls.inputs), run)
    return calls.first(done), written


def count_completed(fn: Callable[..., Any], calls: CallSequence) -> int:
    """Makes the calls until a later one raises, and counts the others. The caller restores the state."""
    for done, call in enumerate(calls.made_with(calls.inputs)):
        try:
            fn(*call.args, **call.kwargs)
        except Exception as error:
            if not done or isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError):
                raise
            return done
    return len(calls)


def _distinct(given: Sequence[Tensor]) -> list[Tensor]:
    return list({id(x): x for x in given}.values())
