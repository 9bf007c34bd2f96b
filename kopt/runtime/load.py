"""`kopt.load`, `kopt.status` and `kopt.refresh`."""

import logging
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, get_args

from kopt.bundle.reader import read_bundle
from kopt.errors import IncompatibleBundle, UsageError
from kopt.graph.weights import is_holder
from kopt.runtime.fallback import PlainServer
from kopt.runtime.load_options import LoadOptions, OnMiss, is_disabled
from kopt.runtime.loaded import Loaded, wrap
from kopt.runtime.status import Status

if TYPE_CHECKING:
    from kopt.runtime.server import BundleServer

PathLike = str | os.PathLike[str]
_log = logging.getLogger("kopt")


def load(
    model: Any,
    path: PathLike | Sequence[PathLike],
    *,
    frozen: bool = False,
    strict: bool = False,
    on_miss: OnMiss = "compile",
    exclude: Iterable[str] = (),
    sha256: str | Sequence[str] | None = None,
    trusted_keys: PathLike | bytes | Iterable[PathLike | bytes] | None = None,
    disable: bool = False,
) -> Loaded:
    """The model, compiled with a bundle's replacements. `model` is left unchanged. A bundle is code: trust its source.

    Its methods, such as `generate`, are served too. `model` may be an object that holds modules, such as a pipeline.

    Every call reads the weights as they are. With `frozen`, they are prepared once, and you promise to call
    `kopt.refresh` after any change to the model.

    Of several paths, the first whose evidence covers this machine is used; `sha256` then gives a digest for each.
    A Helion kernel's bundle holds the kernel as Triton, so `model` may then be None.
    """
    if not (callable(model) or model is None or is_holder(model)):
        raise UsageError(f"The model is a {type(model).__name__}. Call kopt.load(model, path), in that order.")
    if on_miss not in get_args(OnMiss):
        raise UsageError(f"on_miss is {on_miss!r}. Use one of {', '.join(map(repr, get_args(OnMiss)))}.")
    if not isinstance(frozen, bool):  # the text "false" would freeze the model
        raise UsageError(f"frozen is {frozen!r}. Give True or False.")
    disable = disable or is_disabled()
    if disable and model is not None:
        return _started(wrap(model, LoadOptions()))
    paths = [path] if isinstance(path, str | os.PathLike) else list(path)
    digests = [None] * len(paths) if sha256 is None else [sha256] if isinstance(sha256, str) else list(sha256)
    if not paths or len(digests) != len(paths):
        raise UsageError(f"There are {len(paths)} paths and {len(digests)} digests. Give at least one, and as many.")
    excluded = {exclude} if isinstance(exclude, str) else set(exclude)
    keys = None
    if trusted_keys is not None:
        from kopt.bundle.signing import public_keys

        keys = public_keys(trusted_keys)
    bundles = tuple(read_bundle(one, digest, keys) for one, digest in zip(paths, digests, strict=True))
    if unknown := excluded - {name for file in bundles for name in file.bundle.sources}:
        raise UsageError(f"exclude names {sorted(unknown)}, which the bundle lacks. `kopt inspect` lists its ids.")
    if model is None or any(call.generated for file in bundles for call in file.bundle.stitch.calls):
        from kopt.runtime.helion import as_triton

        model = as_triton(model, [file.bundle for file in bundles])
    trusted = tuple(x.sha256 for x, pin in zip(bundles, digests, strict=True) if pin is not None or keys is not None)
    options = LoadOptions(bundles, trusted, strict, on_miss, tuple(sorted(excluded)), frozen)
    return _started(wrap(model, LoadOptions() if disable else options))


def status(fast: Loaded) -> Status:
    """What is in use, why anything fell back, and how many calls took each path."""
    return server_of(fast).status()


def refresh(fast: Loaded) -> None:
    """Prepares a frozen model's weights again. A live model needs no refresh, and takes no harm from one."""
    server_of(fast).refresh()
    _log.info("Prepared the weights again")


def server_of(fast: Any) -> "BundleServer | PlainServer":
    if not isinstance(fast, Loaded):
        raise UsageError(f"This is a {type(fast).__name__}. Pass what kopt.load returned.")
    return fast._kopt_server


def bundle_server(fast: Loaded) -> "BundleServer":
    if isinstance(server := server_of(fast), PlainServer):
        raise IncompatibleBundle("No bundle is in use, so there is nothing to check. Unset KOPT_DISABLE.")
    return server


def _started(fast: Loaded) -> Loaded:
    """So that `load` itself raises or warns of a bundle that does not fit."""
    server_of(fast)
    return fast
