"""Learning which tensors a run writes, so that a snapshot need copy only those."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kopt._torch.serving.interpreter import around_launches
from kopt._torch.serving.ops import OpOverload, schema_of, tree_leaves
from kopt._torch.serving.tensors import storage_id
from kopt.capture.dispatch_mode import EagerDispatchMode
from kopt.graph import tensors
from kopt.runtime.snapshot import Snapshot
from kopt.spec import Call


class _CopyOnWrite(EagerDispatchMode):
    """Calls `save` with each tensor that an op is about to write, and `keep` with each that NumPy may be handed."""

    def __init__(self, save: Callable[[Tensor], None], keep: Callable[[Tensor], None]) -> None:
        super().__init__()
        self.save, self.keep = save, keep

    def call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if isinstance(op, OpOverload) and schema_of(op).is_mutable:
            for i, formal in enumerate(schema_of(op).arguments):
                if formal.alias_info and formal.alias_info.is_write:
                    for tensor in tree_leaves(args[i] if i < len(args) else kwargs.get(formal.name)):
                        for part in tensors.parts(tensor).values() if isinstance(tensor, Tensor) else ():
                            if part.layout == torch.strided:
                                self.save(part)
        elif op is torch.ops.aten.detach.default and tensors.is_plain(args[0]) and args[0].is_cpu:
            self.keep(args[0])
        return op(*args, **kwargs)


def probe(snapshot: Snapshot, run: Callable[[], object] | None = None) -> set[str]:
    """Runs the model once, or `run`, to learn which tensors it writes or rebinds, and copies those first."""
    names: dict[int, list[str]] = {}
    for name, tensor in snapshot.tensors.items():
        names.setdefault(storage_id(tensor), []).append(name)
    written: set[str] = set()
    small = set(snapshot.copies)

    def keep(tensor: Tensor) -> None:
        for name in names.get(storage_id(tensor), ()):
            if name not in snapshot.copies:
                snapshot.copies[name] = snapshot.tensors[name].detach().clone()

    def save(tensor: Tensor) -> None:
        keep(tensor)
        written.update(names.pop(storage_id(tensor), ()))

    def launch(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A Triton kernel's writes show only in the values."""
        given = {storage_id(x) for x in (*args, *kwargs.values()) if isinstance(x, Tensor)}
        large = [name for storage in given for name in names.get(storage, ()) if name not in snapshot.copies]
        before = {name: snapshot.tensors[name].detach().clone() for name in large}
        try:
            return run(*args, **kwargs)
        finally:
            snapshot.copies |= {
                name: x for name, x in before.items() if not tensors.same_bits(x, snapshot.tensors[name])
            }

    try:
        with snapshot.same_randomness(), torch.no_grad(), _CopyOnWrite(save, keep), around_launches(launch):
            (run or functools.partial(snapshot.model, *snapshot.call.args, **snapshot.call.kwargs))()
        written |= snapshot.changed().keys()
        snapshot.copies = {name: x for name, x in snapshot.copies.items() if name in small or name in written}
        return written
    finally:
        snapshot.restore()


@contextlib.contextmanager
def preserved(model: Any, call: Call) -> Iterator[Snapshot]:
    """Restores the model, the arguments and the random generators on leaving; `restore()` does the first two sooner.

    Where their tensors are too large to copy, the model first runs once, to learn which of them it writes.
    """
    snapshot = Snapshot(model, call)
    if len(snapshot.copies) < len(snapshot.tensors):
        # A model that raises will do so again inside the block, where the caller can explain it.
        with contextlib.suppress(Exception):
            probe(snapshot)
    try:
        with snapshot.same_randomness():
            yield snapshot
    finally:
        snapshot.restore()
