"""A bundle's precompiled graphs: finding the one for a graph of Dynamo's, and saving them at build time."""

import contextlib
import hashlib
import logging
import platform
import sys
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec import Struct
from torch import fx

from kopt._torch.serving import compiled_code, graph_identity
from kopt._torch.serving.graph_identity import NotPortable
from kopt._torch.serving.tracing import autocast_off
from kopt.bundle.precompiled import Machine, differences, parts
from kopt.bundle.schema import Bundle
from kopt.graph.environment import environment
from kopt.graph.weights import owned_tensors
from kopt.runtime.stitching import Plan
from kopt.version import VERSION

Compiled = Callable[..., Any]

_RENEW = "To renew it: kopt verify BUNDLE SPEC --stamp --precompile -o NEW.kopt"
_UNKNOWN = "the bundle has no code for it: its ops, inputs, device or gradient mode differ from the build's"
_MAX_REASONS = 100
_log = logging.getLogger("kopt")


class Saved(Struct, frozen=True):
    """One compiled graph. With no `plan` it is torch.compile's own; with no `code`, its plan places nothing."""

    key: str
    settings: dict[str, str]
    guards: str
    plan: Plan | None
    code: bytes | None


class Part(Struct, frozen=True):
    """precompiled/<id>.bin, which only the release that wrote it reads."""

    graphs: tuple[Saved, ...] = ()
    binaries: compiled_code.Binaries = compiled_code.Binaries()

    def encode(self) -> bytes:
        return zlib.compress(msgspec.msgpack.encode(self))


@dataclass
class Request:
    """A graph that Dynamo has handed over. `why` says what stands in the way of precompiled code for it."""

    module: fx.GraphModule
    inputs: list[Any]
    key: str = ""
    settings: dict[str, str] = field(default_factory=dict)
    why: str = ""
    started: float = field(default_factory=time.perf_counter)


class Shelf:
    """The precompiled graphs of one loaded model. While `saving`, those that it compiles are added."""

    def __init__(self, part: Part | None = None, saving: bool = False) -> None:
        self.graphs = list(part.graphs) if part else []
        self.counts = {"precompiled": 0, "from_source": 0}
        self.reasons: dict[str, None] = {}
        self._binaries = part.binaries if part else compiled_code.Binaries()
        self._saving = saving

    def request(self, module: fx.GraphModule, inputs: list[Any], model: Any, config: Mapping[str, Any]) -> Request:
        """To be made before any tracing, which may fix a size that Dynamo left open."""
        request = Request(module, inputs)
        if self.graphs or self._saving:
            try:
                request.settings = graph_identity.settings(inputs, config)
                request.key = graph_identity.graph_key(module, inputs, set(map(id, owned_tensors(model))))
            except NotPortable as error:
                request.why = str(error)
            except Exception as error:  # noqa: BLE001 - whatever it is, the source still works
                request.why = f"it could not be identified ({_brief(error)})"
        return request

    def find(
        self, request: Request, config: Mapping[str, Any], accepts: Callable[[Plan], bool] | None = None
    ) -> tuple[Saved, Compiled | None] | None:
        """Stitched code with a plan that `accepts` takes, or without that, torch.compile's own code."""
        if self._saving or not request.key:
            return None
        request.why = request.why or _UNKNOWN
        for saved in (x for x in self.graphs if x.key == request.key and (x.plan is None) == (accepts is None)):
            ours, theirs = request.settings, saved.settings
            if changed := sorted(name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name)):
                request.why = f"these differ from the build's: {', '.join(changed[:5])}"
            elif accepts and saved.plan and not accepts(saved.plan):
                request.why = "its code has other replacements than those in use, or was built with another `frozen`"
            else:
                try:
                    if graph_identity.guards_hold(saved.guards, request.inputs):
                        code, request.why = self._restore(saved, config), ""
                        return saved, code
                    request.why = "its code is for other sizes"
                except Exception as error:  # noqa: BLE001 - whatever it is, the source still works
                    request.why = f"its code did not load ({_brief(error)})"
        return None

    def _restore(self, saved: Saved, config: Mapping[str, Any]) -> Compiled | None:
        # A stitched graph has its casts written out.
        with autocast_off() if saved.plan else contextlib.nullcontext():
            return compiled_code.restore(saved.code, config, self._binaries) if saved.code else None

    def compiling(self) -> contextlib.AbstractContextManager[Any]:
        return compiled_code.saving() if self._saving else contextlib.nullcontext()

    def loaded(self, request: Request, what: str) -> None:
        self.counts["precompiled"] += 1
        _log.info("Loaded %s from precompiled code in %.1f s", what, time.perf_counter() - request.started)

    def compiled(self, request: Request, what: str, compiled: Compiled | None, plan: Plan | None = None) -> None:
        if self._saving and not request.why:
            try:
                code = compiled_code.save(compiled) if compiled else None
                self.graphs.append(
                    Saved(request.key, request.settings, graph_identity.size_guards(request.inputs), plan, code)
                )
            except NotPortable as error:
                request.why = str(error)
        if compiled:
            self.counts["from_source"] += 1
            _log.info("Compiled %s in %.1f s", what, time.perf_counter() - request.started)
        if request.why:
            self.note(f"A graph is compiled from source, because {request.why}.")

    def note(self, reason: str) -> None:
        if reason not in self.reasons and len(self.reasons) < _MAX_REASONS:
            self.reasons[reason] = None
            _log.warning("%s", reason)


def shelf_for(bundle: Bundle, trusted: bool, device: torch.device) -> Shelf:
    """An empty one, with the reason, unless the bundle is trusted and has a part for this machine."""
    if not bundle.precompiled:
        return Shelf()
    if not trusted:
        return _empty("it holds pickles, which are read only if kopt.load is given sha256= or trusted_keys=.")
    here = machine(device)
    found = sorted(((differences(there, here), code) for there, code in parts(bundle)), key=lambda x: len(x[0]))
    if not found:
        return _empty(f"kopt {VERSION} cannot read it. {_RENEW}")
    changed, code = found[0]
    if changed:
        return _empty(f"it is for another machine: {'; '.join(changed)}. {_RENEW}")
    try:
        part = msgspec.msgpack.decode(zlib.decompress(code), type=Part)
    except (zlib.error, msgspec.DecodeError) as error:
        return _empty(f"kopt {VERSION} cannot read it ({error}). {_RENEW}")
    try:
        compiled_code.install(part.binaries, device)
    except OSError as error:
        return _empty(f"it cannot be unpacked ({error}). Point TORCHINDUCTOR_CACHE_DIR to a folder that is writable.")
    except Exception as error:  # noqa: BLE001 - whatever it is, the source still works
        return _empty(f"it cannot be unpacked ({_brief(error)}).")
    return Shelf(part)


def machine(device: torch.device, cpu_code: bool = True) -> Machine:
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    return Machine(environment(device), python, VERSION, _processor() if cpu_code else "")


def _empty(why: str) -> Shelf:
    shelf = Shelf()
    shelf.note(f"The bundle's precompiled code is not used, because {why}")
    return shelf


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error)[:200]}"


def _processor() -> str:
    """Inductor compiles C++ for every feature of the CPU that it runs on."""
    lines: Sequence[str] = []
    with contextlib.suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    features = next((line.partition(":")[2] for line in lines if line.startswith(("flags", "Features"))), "")
    return hashlib.sha256(repr((platform.machine(), sorted(features.split()))).encode()).hexdigest()[:8]
