"""Choosing the bundle that covers this machine. The modules that patch torch are imported only once one is chosen."""

import logging
import warnings
from typing import TYPE_CHECKING, Any

import torch

from kopt.bundle.compat import mismatch
from kopt.bundle.reader import BundleFile
from kopt.bundle.schema import Bundle
from kopt.errors import IncompatibleBundle
from kopt.graph.environment import environment
from kopt.graph.weights import owned_tensors, weights_owner
from kopt.runtime import fallback
from kopt.runtime.fallback import PlainServer
from kopt.runtime.load_options import LoadOptions, is_disabled

if TYPE_CHECKING:
    from kopt.runtime.server import BundleServer

_log = logging.getLogger("kopt")


def server_for(model: Any, options: LoadOptions) -> "BundleServer | PlainServer":
    if not options.bundles or is_disabled():
        _log.info("Disabled, so the model gets plain torch.compile")
        return PlainServer(model)
    reasons, other_models = [], 0
    for file in options.bundles:
        if (entry := _missing_entry_point(model, file.bundle)) is not None:
            reasons.append(fallback.missing_entry_point(file.path, file.bundle.stitch.model, entry))
            other_models += 1
            continue
        device = device_of(weights_owner(model, file.bundle.stitch.workload), file.bundle)
        if (difference := mismatch(file.bundle.evidence, environment(device))) is None:
            from kopt.runtime.server import open_server

            _warn_if_never_timed_live(file, device, options)
            return open_server(model, file, device, options)
        reasons.append(fallback.other_machine(file.path, difference))
    first = options.bundles[0].bundle.stitch
    if len(options.bundles) == 1 and not (
        first.replacements or first.workload
    ):  # with nothing to apply, it fits anywhere
        return PlainServer(model, first.compile, sha256=options.bundles[0].sha256)
    if options.strict or (options.on_miss == "raise" and other_models == len(reasons)):  # every call would miss
        raise IncompatibleBundle("\n".join(reasons))
    return PlainServer(model, first.compile, "\n".join(reasons))


def _missing_entry_point(model: Any, bundle: Bundle) -> str | None:
    if not any(bundle.stitch.entries):
        return None if callable(model) else ""
    from kopt.runtime.entry_points import entry_at

    return next((entry for entry in bundle.stitch.entries if entry_at(model, entry) is None), None)


def device_of(model: Any, bundle: Bundle) -> torch.device:
    """Where the model will run. Its weights may still be on their way to the GPU."""
    gpus = [tensor.device for tensor in owned_tensors(model) if tensor.is_cuda]
    wants_gpu = any(evidence.environment.device == "cuda" for evidence in bundle.evidence)
    return gpus[0] if gpus else torch.device("cuda" if wants_gpu and torch.cuda.is_available() else "cpu")


def _warn_if_never_timed_live(file: BundleFile, device: torch.device, options: LoadOptions) -> None:
    live = [evidence for evidence in file.bundle.evidence if not evidence.environment.frozen]
    if file.bundle.stitch.replacements and not options.frozen and mismatch(live, environment(device)):
        warnings.warn(
            f"{file.path} was timed only with frozen weights. It is loaded live, so every call reads the weights as "
            "they are, which may be slower. For its measured speed, pass frozen=True and call kopt.refresh after any "
            "change to the model. Or build it again for live weights.",
            stacklevel=2,
        )
