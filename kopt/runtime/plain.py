"""Serving a model when no bundle is in use. This is the way out when kopt fails, so it is torch.compile itself."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from kopt._torch.serving.compiled_module import unusual_stance
from kopt.runtime.status import Status, Tally
from kopt.spec import Call


class PlainServer:
    """`arguments` are the bundle's for torch.compile, and `reason` says why the bundle is of no use here."""

    def __init__(
        self,
        model: Callable[..., Any],
        arguments: Mapping[str, Any] = {},
        reason: str | None = None,
        sha256: str | None = None,
    ) -> None:
        try:
            compiled = torch.compile(model, **arguments)
        except RuntimeError:  # another torch version may not know them, which must not stop a fallback
            arguments, compiled = {}, torch.compile(model)
        self._run = compiled.forward if isinstance(compiled, torch.nn.Module) else compiled
        self._cuda_graphs = arguments.get("mode") in ("reduce-overhead", "max-autotune") or bool(
            (arguments.get("options") or {}).get("triton.cudagraphs")
        )
        self._tally, self._sha256 = Tally(), sha256
        if reason:
            self._tally.report(f"{reason}\nUsing plain torch.compile.")

    def serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self._run(*args, **kwargs)
        next(self._tally.counts["eager" if unusual_stance() == "force_eager" else "compiled"])
        return result

    def warm_up_calls(self, call: Call) -> list[Call]:
        return [call] * (3 if self._cuda_graphs else 1)

    @property
    def last_miss(self) -> None:
        return None

    def refresh(self) -> None:
        """Nothing is prepared."""

    def status(self) -> Status:
        return Status((), tuple(self._tally.fallbacks), self._tally.calls, self._sha256)
