"""A dispatch mode that sees every op, also of code that would compile itself."""

from collections.abc import Sequence
from typing import Any

import torch

from kopt._torch.building.dispatch import TorchDispatchMode


class EagerDispatchMode(TorchDispatchMode):
    """Sees each ATen op that runs inside its block."""

    supports_higher_order_operators = True

    def __enter__(self) -> Any:
        # Code that compiles itself, as torch.cond does, would hide its ops or fail under the watch.
        self._stance = torch.compiler.set_stance("force_eager")
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._stance.__exit__(*error)

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return self.call(func, args, kwargs or {})

    def call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError
