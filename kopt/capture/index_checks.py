"""Stops a call that kopt has made up before an index goes out of bounds, as when a cache is full.

On a GPU that would be a device-side assert, after which the process can launch nothing more.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kopt._torch.serving.interpreter import around_launches
from kopt._torch.serving.ops import OpOverload, schema_of, tree_leaves
from kopt.capture.dispatch_mode import EagerDispatchMode
from kopt.graph import tensors

_FLAGS = (torch.bool, torch.uint8)
_INTEGERS = (*_FLAGS, torch.int8, torch.int16, torch.int32, torch.int64)
# ATen ops that trust a tensor's values, by the name of that argument or by their own.
_TRUSTED = {"index", "indices", "target", "targets", "offsets", "lengths", "repeats"}
_TRUSTING = ("assert", "one_hot")


class IndexChecker(EagerDispatchMode):
    """Raises IndexError in place of an op that might index out of bounds.

    The first call is the user's own, so what it does is safe. In later ones, ATen's common indexing ops are checked.
    Any other op that may index, such as a model's own kernel, must get the shapes and integers that it got at first.
    If `trusting`, only the common ops are checked, from the first call on.
    """

    def __init__(self, trusting: bool = False) -> None:
        super().__init__()
        self.past_first_call, self._trusting = False, trusting
        self._safe: set[str] = set()

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        def launch(run: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
            self._require_known(id(kernel), (args, kwargs))
            return run(kernel, *args, **kwargs)

        with self, around_launches(launch):
            yield

    def call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not isinstance(op, OpOverload) or op.namespace not in ("aten", "prims", "prim", "profiler"):
            self._require_known(op, (args, kwargs))
            return op(*args, **kwargs)
        name, formals = op.overloadpacket.__name__, (formal.name for formal in schema_of(op).arguments)
        given = dict(zip(formals, args, strict=False)) | kwargs
        trusted = tree_leaves([given[key] for key in given.keys() & _TRUSTED])
        trusts = any(isinstance(x, Tensor) for x in trusted) or any(word in name for word in _TRUSTING)
        if trusts and not (within := _is_within(name, given)):
            if self._trusting and within is not None:
                raise IndexError(f"{op} would index out of bounds.")
            self._require_known(op, given)
        return op(*args, **kwargs)

    def _require_known(self, op: object, arguments: Any) -> None:
        leaves = tree_leaves(arguments)
        key = repr([op, *((x.shape, _range(x)) if isinstance(x, Tensor) else isinstance(x, int) and x for x in leaves)])
        if self.past_first_call and key not in self._safe:
            raise IndexError(f"{op} might index out of bounds.")
        self._safe.add(key)


def _is_within(name: str, given: dict[str, Any]) -> bool | None:
    """Whether the indices are in range. None if this is not one of the common indexing ops."""
    if name == "embedding":
        return _fits(given["indices"], 0, len(given["weight"]))
    if given.keys() >= {"self", "dim", "index"}:
        return _fits(given["index"], 0, (given["self"].shape or (1,))[given["dim"]])
    if "index" not in name or not isinstance(given.get("indices"), list | tuple):
        return None
    dim = 0
    for index in given["indices"]:
        is_mask = index is not None and index.dtype in _FLAGS
        if index is not None and not is_mask and not _fits(index, -given["self"].shape[dim], given["self"].shape[dim]):
            return False
        dim += index.dim() if is_mask else 1
    return True


def _fits(index: Tensor, start: int, stop: int) -> bool:
    return all(start <= value < stop for value in _range(index))


def _range(tensor: Tensor) -> list[int]:
    """The least and the largest of its integers, if it holds any."""
    if tensor.dtype not in _INTEGERS or not tensors.is_plain(tensor) or not tensor.numel():
        return []
    return torch.stack([tensor.min(), tensor.max()]).tolist()
