"""kopt makes a PyTorch model faster than torch.compile does, and proves it.

The names in `__all__` are the public interface. Each is imported on first use, so that a server loads only the runtime.
"""

import importlib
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
    from kopt.pipeline.build import build
    from kopt.pipeline.inspection import inspect
    from kopt.pipeline.verify import verify
    from kopt.runtime.load import load, refresh, status
    from kopt.runtime.warmup import warmup
    from kopt.spec import Call, Spec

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

_HOMES = {"build": "pipeline.build", "verify": "pipeline.verify", "inspect": "pipeline.inspection"}
_HOMES |= dict.fromkeys(("Call", "Spec"), "spec")
_HOMES |= dict.fromkeys(("load", "refresh", "status"), "runtime.load") | {"warmup": "runtime.warmup"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kopt' has no attribute {name!r}")
    return getattr(importlib.import_module(f"kopt.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
