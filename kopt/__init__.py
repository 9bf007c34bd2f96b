"""kopt makes a PyTorch model faster than torch.compile does, and proves it.

The names in `__all__` are the public interface. Each is imported on first use, so that a server loads only the runtime.
"""

import importlib
import sys
import types
from typing import TYPE_CHECKING, Any

from kopt.errors import (
    BatchPending,
    BundleError,
    FallbackWarning,
    IncompatibleBundle,
    InternalError,
    KoptError,
    ResourceError,
    SpecError,
    SpeedupNotReached,
    UsageError,
)
from kopt.version import VERSION as __version__

if TYPE_CHECKING:
    from kopt.build import build
    from kopt.inspection import inspect
    from kopt.runtime.load import load, refresh, status, warmup
    from kopt.spec import Call, Spec
    from kopt.verify import verify

__all__ = [
    "BatchPending",
    "BundleError",
    "Call",
    "FallbackWarning",
    "IncompatibleBundle",
    "InternalError",
    "KoptError",
    "ResourceError",
    "Spec",
    "SpecError",
    "SpeedupNotReached",
    "UsageError",
    "__version__",
    "build",
    "inspect",
    "load",
    "refresh",
    "status",
    "verify",
    "warmup",
]

_HOMES = {"build": "build", "verify": "verify", "inspect": "inspection", "Call": "spec", "Spec": "spec"}
_HOMES |= dict.fromkeys(("load", "refresh", "status", "warmup"), "runtime.load")


class _Package(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'kopt' has no attribute {name!r}")
        return getattr(importlib.import_module(f"kopt.{_HOMES[name]}"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the module kopt.build would otherwise hide the function of that name.
        if not (name in _HOMES and isinstance(value, types.ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return list(__all__)


sys.modules[__name__].__class__ = _Package
