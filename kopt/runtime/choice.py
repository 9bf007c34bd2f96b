"""Choosing the bundle that covers this machine, and making its server.

The modules that patch torch are imported only once a bundle is chosen.
"""

import logging
import os
import warnings
from collections.abc import Callable
from typing import Any, Literal, Protocol

import torch
from msgspec import Struct, structs

from kopt.bundle.compat import mismatch
from kopt.bundle.container import Container
from kopt.bundle.members import from_members
from kopt.bundle.reader import BundleFile
from kopt.bundle.schema import Bundle
from kopt.bundle.writer import pack, to_members
from kopt.errors import IncompatibleBundle
from kopt.graph.environment import environment
from kopt.graph.weights import owned_tensors
from kopt.runtime.plain import PlainServer
from kopt.runtime.status import Status
from kopt.spec import Call

OnMiss = Literal["compile", "eager", "raise"]

_log = logging.getLogger("kopt")


class Serving(Protocol):
    """What stands behind a loaded model."""

    def serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
    def warm_up_calls(self, call: Call) -> list[Call]: ...
    def refresh(self) -> None: ...
    def status(self) -> Status: ...
    @property
    def last_miss(self) -> str | None: ...


class LoadOptions(Struct, frozen=True):
    """`kopt.load`'s arguments, with the bundles read. With none, it was disabled.

    `trusted` holds the digests of those that were pinned or signed, whose precompiled code may be read.
    """

    bundles: tuple[BundleFile, ...] = ()
    trusted: tuple[str, ...] = ()
    strict: bool = False
    on_miss: OnMiss = "compile"
    exclude: tuple[str, ...] = ()
    frozen: bool = False

    def to_plain(self) -> dict[str, Any]:
        """For a pickle, which a later release must read: builtins only, and each bundle in its file format."""
        stored = [(pack(to_members(one.bundle)), one.sha256, one.path) for one in self.bundles]
        return structs.asdict(self) | {"bundles": stored}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "LoadOptions":
        bundles = []
        for data, sha256, path in plain["bundles"]:
            bundle, version = from_members(Container(data))
            bundles.append(BundleFile(bundle, sha256, version, path))
        return structs.replace(cls(**plain), bundles=tuple(bundles))


def is_disabled() -> bool:
    return os.environ.get("KOPT_DISABLE", "").lower() in ("1", "true", "yes")


def server_for(model: Callable[..., Any], options: LoadOptions) -> Serving:
    if not options.bundles or is_disabled():
        _log.info("Disabled, so the model gets plain torch.compile")
        return PlainServer(model)
    reasons = []
    for opened in options.bundles:
        device = device_of(model, opened.bundle)
        if (reason := mismatch(opened.bundle.evidence, environment(device))) is None:
            from kopt.runtime.server import open_server

            _warn_if_never_timed_live(opened, device, options)
            return open_server(model, opened, device, options)
        reasons.append(
            f"{opened.path}: {reason.rstrip('.')}. To prove it here: kopt verify {opened.path} SPEC --stamp -o NEW.kopt"
        )
    first = options.bundles[0].bundle.stitch
    if len(options.bundles) == 1 and not first.replacements:  # with nothing to apply, it fits anywhere
        return PlainServer(model, first.compile, sha256=options.bundles[0].sha256)
    if options.strict:
        raise IncompatibleBundle("\n".join(reasons))
    return PlainServer(model, first.compile, "\n".join(reasons))


def device_of(model: Any, bundle: Bundle) -> torch.device:
    """Where the model will run. Its weights may still be on their way to the GPU."""
    gpus = [tensor.device for tensor in owned_tensors(model) if tensor.is_cuda]
    wants_gpu = any(evidence.environment.device == "cuda" for evidence in bundle.evidence)
    return gpus[0] if gpus else torch.device("cuda" if wants_gpu and torch.cuda.is_available() else "cpu")


def _warn_if_never_timed_live(opened: BundleFile, device: torch.device, options: LoadOptions) -> None:
    live = [evidence for evidence in opened.bundle.evidence if not evidence.environment.frozen]
    if opened.bundle.stitch.replacements and not options.frozen and mismatch(live, environment(device)):
        warnings.warn(
            f"{opened.path} was timed only with frozen weights. It is loaded live, so every call reads the weights as "
            "they are, which may be slower. For its measured speed, pass frozen=True and call kopt.refresh after any "
            "change to the model. Or build it again for live weights.",
            stacklevel=2,
        )
