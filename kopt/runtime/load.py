"""`load`, `warmup`, `status` and `refresh`."""

import functools
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, get_args

import msgspec
import torch
from msgspec import Struct

from kopt.bundle.archive import read_bundle
from kopt.bundle.compat import mismatch
from kopt.bundle.schema import Bundle
from kopt.bundle.signing import Key, public_keys
from kopt.errors import BundleError, IncompatibleBundle, ReplacementError, UsageError
from kopt.graph import internals
from kopt.graph.environment import environment
from kopt.graph.generated import is_helion
from kopt.graph.replacement import Program
from kopt.graph.weights import owned_tensors
from kopt.runtime.generated import as_triton
from kopt.runtime.precompiled import Shelf, shelf_for
from kopt.runtime.server import OnMiss, Server
from kopt.spec import as_calls

_is_tracing = torch.compiler.is_dynamo_compiling
PathLike = str | os.PathLike[str]
_log = logging.getLogger("kopt")
_log.addHandler(logging.NullHandler())


class Status(Struct, frozen=True):
    """`applied` holds the ids of the replacements compiled in so far, and `calls` counts calls by path.

    `graphs` counts those that came precompiled and those compiled from source. `not_precompiled` says why a
    bundle's precompiled code did not serve.
    """

    applied: tuple[str, ...]
    fallbacks: tuple[str, ...]
    calls: dict[str, int]
    sha256: str | None
    graphs: dict[str, int] = {}
    not_precompiled: tuple[str, ...] = ()

    def to_json(self) -> str:
        """One line. Later releases may add fields, and keep these."""
        return msgspec.json.encode(self).decode()


class LoadedModule(torch.nn.Module):
    """Like torch.compile's result: it holds the model as `_orig_mod`, and passes attributes on to it."""

    def __init__(self, model: Callable[..., Any], server: Server, sha256: str | None, strict: bool) -> None:
        super().__init__()
        self.training = getattr(model, "training", False)
        self._orig_mod = model
        vars(self).update(_kopt_server=server, _kopt_sha256=sha256, _kopt_strict=strict)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # nn.Module's dispatch takes a microsecond or two, which is 1-2% of a small model's call under CUDA graphs.
        if self._forward_hooks or self._forward_pre_hooks or _is_tracing():
            return super().__call__(*args, **kwargs)
        return self._kopt_server.serve(args, kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if _is_tracing():  # inside the user's own torch.compile
            return internals.untraced(self._kopt_server.serve)(args, kwargs)
        return self._kopt_server.serve(args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "_orig_mod":
            return super().__getattr__(name)
        return getattr(self._orig_mod, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_kopt_server" in vars(self) and name not in vars(self) and not hasattr(type(self), name):
            setattr(self._orig_mod, name, value)
        else:
            super().__setattr__(name, value)


class LoadedFunction:
    """The same for a function or a method. A module would not do: `model.forward = module` is silently ignored."""

    def __init__(self, model: Callable[..., Any], server: Server, sha256: str | None, strict: bool) -> None:
        functools.update_wrapper(self, model, updated=())
        self._kopt_server, self._kopt_sha256, self._kopt_strict = server, sha256, strict

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _is_tracing():
            return internals.untraced(self._kopt_server.serve)(args, kwargs)
        return self._kopt_server.serve(args, kwargs)


Loaded = LoadedModule | LoadedFunction


def load(
    model: Callable[..., Any] | None,
    path: PathLike | Sequence[PathLike],
    *,
    strict: bool = False,
    on_miss: OnMiss = "compile",
    exclude: Iterable[str] = (),
    sha256: str | Sequence[str] | None = None,
    trusted_keys: Key | Iterable[Key] | None = None,
    disable: bool = False,
) -> Loaded:
    """The model, compiled with a bundle's replacements. `model` is left unchanged. A bundle is code: trust its source.

    Of several paths, the first whose evidence covers this machine is used; `sha256` then gives a digest for each.
    A Helion kernel's bundle holds the kernel as Triton, so `model` may then be None.
    """
    if not callable(model) and model is not None:
        raise UsageError(f"The model is a {type(model).__name__}. Call kopt.load(model, path), in that order.")
    if on_miss not in get_args(OnMiss):
        raise UsageError(f"on_miss is {on_miss!r}. Use one of {', '.join(map(repr, get_args(OnMiss)))}.")
    loaded = LoadedModule if isinstance(model, torch.nn.Module) else LoadedFunction
    disable = disable or os.environ.get("KOPT_DISABLE", "").lower() in ("1", "true", "yes")
    if disable and model is not None:
        _log.info("Disabled, so no bundle is opened and the model gets plain torch.compile")
        return loaded(model, Server(model, {}), None, strict=False)
    paths = [path] if isinstance(path, str | os.PathLike) else list(path)
    digests = [None] * len(paths) if sha256 is None else [sha256] if isinstance(sha256, str) else list(sha256)
    if not paths or len(digests) != len(paths):
        raise UsageError(f"There are {len(paths)} paths and {len(digests)} digests. Give at least one, and as many.")
    excluded = {exclude} if isinstance(exclude, str) else set(exclude)
    trusted = None if trusted_keys is None else public_keys(trusted_keys)
    bundles = [read_bundle(one, digest, trusted) for one, digest in zip(paths, digests, strict=True)]
    if unknown := excluded - {name for opened in bundles for name in opened.bundle.sources}:
        raise UsageError(f"exclude names {sorted(unknown)}, which the bundle lacks. `kopt inspect` lists its ids.")
    if model is None or is_helion(model):
        fits = [x for x in bundles if not mismatch(x.bundle.evidence, environment(_device(model, x.bundle)))]
        model = as_triton(model, (fits or bundles)[0].bundle) if fits or model is None else model
    if disable:
        return loaded(model, Server(model, {}), None, strict=False)
    reasons = []
    for opened, digest in zip(bundles, digests, strict=True):
        bundle, device = opened.bundle, _device(model, opened.bundle)
        reason = mismatch(bundle.evidence, environment(device))
        # With nothing to apply a bundle fits anywhere, but a later one that was built here is the better choice.
        if reason is None or (len(bundles) == 1 and not bundle.stitch.replacements):
            arguments, programs = _usable(bundle), _programs(bundle, excluded)
            _log.info("Loaded %s (sha256 %s) with %d replacements", opened.path, opened.sha256, len(programs))
            shelf = shelf_for(bundle, digest is not None or trusted is not None, device)
            if shelf.graphs and (left_out := sorted(excluded & bundle.sources.keys())):
                shelf.note(f"Graphs that held {', '.join(left_out)} are compiled from source, because of `exclude`.")
            server = Server(model, arguments, bundle, programs, on_miss, shelf)
            return loaded(model, server, opened.sha256, strict)
        reasons.append(
            f"{opened.path}: {reason.rstrip('.')}. To prove it here: kopt verify {opened.path} SPEC --stamp -o NEW.kopt"
        )
    if strict:
        raise IncompatibleBundle("\n".join(reasons))
    server = Server(model, _usable(bundles[0].bundle, or_defaults=True))
    server.report("\n".join(reasons) + "\nUsing plain torch.compile.")
    return loaded(model, server, None, strict)


def warmup(fast: Loaded, inputs: Any) -> Status:
    """Compiles now, by calling the model on `inputs` without gradients. Under `strict`, a miss raises.

    A call within the bundle's bounds is also made at other sizes, enough to compile for them all.
    """
    server = _server(fast)
    for call in (one for given in as_calls(inputs) for one in server.spread(given)):
        with torch.no_grad():
            for _ in range(3 if server.uses_cuda_graphs else 1):  # CUDA graphs warm up, record, then replay
                fast(*call.args, **call.kwargs)
        if fast._kopt_strict and server.current.miss:
            raise IncompatibleBundle(server.current.miss)
    return status(fast)


def status(fast: Loaded) -> Status:
    """What is in use, why anything fell back, and how many calls took each path."""
    server = _server(fast)
    shelf = server.compiler.shelf
    applied, fallbacks = tuple(server.applied), tuple(server.fallbacks)
    return Status(applied, fallbacks, server.calls, fast._kopt_sha256, dict(shelf.counts), tuple(shelf.reasons))


def refresh(fast: Loaded) -> None:
    """Prepares weights again. Needed after writes that torch does not version, such as those through `.data`."""
    _server(fast).store.refresh()
    _log.info("Prepared the weights again")


def load_with(model: Callable[..., Any], bundle: Bundle, shelf: Shelf) -> Loaded:
    """For a bundle in memory, whose graphs go on `shelf` or come from it."""
    server = Server(model, _usable(bundle), bundle, _programs(bundle, set()), "eager", shelf)
    return LoadedFunction(model, server, None, strict=False)


def prepared_bytes(fast: Loaded) -> int:
    return _server(fast).store.nbytes


def last_miss(fast: Loaded) -> str | None:
    """Why this thread's last call fell back, if it did."""
    return _server(fast).current.miss


def unknown_graphs(fast: Loaded) -> int:
    """How many graphs covered calls have brought that the bundle lacks."""
    return len(_server(fast).unknown_graphs)


def _server(fast: Any) -> Server:
    if not isinstance(fast, Loaded):
        raise UsageError(f"This is a {type(fast).__name__}. Pass what kopt.load returned.")
    return fast._kopt_server


def _device(model: Any, bundle: Bundle) -> torch.device:
    """Where the model will run. Its weights may still be on their way to the GPU."""
    gpus = [tensor.device for tensor in owned_tensors(model) if tensor.is_cuda]
    wants_gpu = any(evidence.environment.device == "cuda" for evidence in bundle.evidence)
    return gpus[0] if gpus else torch.device("cuda" if wants_gpu and torch.cuda.is_available() else "cpu")


def _usable(bundle: Bundle, or_defaults: bool = False) -> dict[str, Any]:
    """The bundle's compile arguments. Another torch version may not know them, which must not stop a fallback."""
    try:
        internals.inductor_config(bundle.stitch.compile)
    except RuntimeError as error:
        if or_defaults:
            return {}
        cause = str(error).split(", known options")[0]
        raise IncompatibleBundle(f"This torch refuses the bundle's compile arguments: {cause}. Build again.") from None
    return bundle.stitch.compile


def _programs(bundle: Bundle, excluded: set[str]) -> dict[str, Program]:
    programs = {}
    for one in bundle.stitch.replacements:
        if one.id not in excluded:
            try:
                programs[one.id] = Program(bundle.sources[one.id], one.config, one.autotune)
            except ReplacementError as error:
                raise BundleError(f"Replacement {one.id} is not allowed to run: {error}") from None
    return programs
