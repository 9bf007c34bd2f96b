"""Inductor cannot launch Triton on a CPU, so there each launch becomes a custom op that interprets it."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._prims_common import clone_preserve_strides
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.tools.tensor_descriptor import TensorDescriptor

from kopt._torch.serving import interpreter
from kopt._torch.serving.triton_launches import functional_launch

_replacement_launches: dict[str, Callable[[list[torch.Tensor], list[torch.Tensor], list[int]], None]] = {}
_own_launches: list[Callable[..., list[torch.Tensor]]] = []


@contextlib.contextmanager
def diverting_launches() -> Iterator[None]:
    """Around the compilation of a graph with launches of the model's own kernels."""
    usual = type(functional_launch).__call__

    def divert(op: Any, **call: Any) -> dict[str, torch.Tensor]:
        given, written = call["kwargs"], call["tensors_to_clone"]
        if any(isinstance(x, torch.Tensor) and x.is_cuda for x in given.values()):
            return usual(op, **call)
        names = [*written, *(name for name, x in given.items() if isinstance(x, torch.Tensor) and name not in written)]
        # From torch 2.15, a written view comes with its base, for Inductor's sake. The interpreter gets real memory.
        call.pop("tensor_bases", None)
        rest = call | {"kwargs": {name: x for name, x in given.items() if name not in names}}
        sizes = [x for x in tree_leaves(rest) if isinstance(x, torch.SymInt)]

        def launch(tensors: list[torch.Tensor], numbers: list[int]) -> list[torch.Tensor]:
            known = iter(numbers)
            now = tree_map_only(torch.SymInt, lambda _: next(known), rest)
            with interpreter.interpreting():
                made = usual(op, **now | {"kwargs": now["kwargs"] | dict(zip(names, tensors, strict=True))})
            return [made[name] for name in written]

        _own_launches.append(launch)
        results = _launch_on_cpu(len(_own_launches) - 1, [given[name] for name in names], sizes, len(written))
        return dict(zip(written, results, strict=True))

    # A hit in AOTAutograd's cache would skip the trace that fills `_own_launches`.
    with (
        mock.patch.object(type(functional_launch), "__call__", divert),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


@torch.library.custom_op("kopt::launch_on_cpu", mutates_args=())
def _launch_on_cpu(number: int, tensors: list[torch.Tensor], sizes: list[int], written: int) -> list[torch.Tensor]:
    return _own_launches[number](tensors, sizes)


@_launch_on_cpu.register_fake
def _(number: int, tensors: list[torch.Tensor], sizes: list[int], written: int) -> list[torch.Tensor]:
    return list(map(clone_preserve_strides, tensors[:written]))


def record_interpreted(
    kernel: Any,
    source: str,
    grid: tuple[int, ...],
    arguments: dict[str, Any],
    descriptors: dict[str, list[int]],
    written: list[str],
) -> None:
    """Adds a launch of a replacement's kernel to the trace in progress. Inductor's caches see `source` in its key."""
    read = [name for name, value in arguments.items() if isinstance(value, torch.Tensor) and name not in written]
    scalars = {name: value for name, value in arguments.items() if not isinstance(value, torch.Tensor)}
    varying = [name for name, value in scalars.items() if isinstance(value, torch.SymInt)]
    sizes = [*grid, *map(scalars.pop, varying)]
    key = hashlib.sha256(repr((source, kernel.__name__, scalars, varying, descriptors, written)).encode()).hexdigest()

    def launch(outputs: list[torch.Tensor], inputs: list[torch.Tensor], numbers: list[int]) -> None:
        given: dict[str, Any] = dict(zip(written + read + varying, [*outputs, *inputs, *numbers[3:]], strict=True))
        given |= {name: TensorDescriptor.from_tensor(given[name], block) for name, block in descriptors.items()}
        interpreter.interpret(kernel, tuple(numbers[:3]), scalars | given)

    _replacement_launches[key] = launch
    _interpret(key, [arguments[name] for name in written], [arguments[name] for name in read], sizes)


@torch.library.custom_op("kopt::interpret", mutates_args=("written",))
def _interpret(key: str, written: list[torch.Tensor], read: list[torch.Tensor], sizes: list[int]) -> None:
    _replacement_launches[key](list(written), list(read), sizes)
