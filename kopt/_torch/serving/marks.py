"""The marks on tensors by which Dynamo learns that a size varies."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from unittest import mock

import torch
import torch._dynamo

_LEFT_BY_GRAPHS = ("_dynamo_weak_dynamic_indices", "_dynamo_propagated_dynamic_indices")


@contextlib.contextmanager
def dynamic_axes(tensor: torch.Tensor, axes: Sequence[int]) -> Iterator[None]:
    """What Dynamo compiles inside the block leaves these sizes open. The tensor keeps no mark."""
    with mock.patch.dict(vars(tensor), _dynamo_weak_dynamic_indices=set()):
        torch._dynamo.maybe_mark_dynamic(tensor, list(axes))
        yield


@contextlib.contextmanager
def unmarked(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Inside the block, the tensors lack the marks that the graph which made them has left."""
    with contextlib.ExitStack() as stack:
        for marks in map(vars, tensors):
            stack.callback(marks.update, {name: marks.pop(name) for name in _LEFT_BY_GRAPHS if name in marks})
        yield
