"""Serving with a bundle's precompiled code: finding the part for this machine, and in it the code for each graph."""

import contextlib
import hashlib
import logging
import platform
import sys
import time
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec import Struct

from kopt._torch.serving import compiled_code, graph_identity
from kopt._torch.serving.graph_identity import NotPortable
from kopt._torch.serving.tracing import autocast_off, bind_directly, in_order
from kopt.bundle.precompiled import Machine, differences, parts
from kopt.bundle.reader import BundleFile
from kopt.bundle.schema import Bundle
from kopt.graph.environment import environment
from kopt.graph.weights import owned_tensors
from kopt.runtime.compiler import Compiler, DynamoGraph, StitchedMetadata, describe
from kopt.runtime.load_options import LoadOptions
from kopt.runtime.status import add_reason
from kopt.runtime.stitching import Compiled
from kopt.version import VERSION

_RENEW = "To renew it: kopt verify BUNDLE SPEC --stamp --precompile -o NEW.kopt"
_UNKNOWN = "the bundle has no code for it: its ops, inputs, device or gradient mode differ from the build's"
_OTHER_REPLACEMENTS = "its code has other replacements than those in use, or was built with another `frozen`"
_log = logging.getLogger("kopt")


class SavedGraph(Struct, frozen=True):
    """With no `metadata` it is torch.compile's own, and with no `code` nothing is placed in it.

    `recipe` is a digest of what was stitched in.
    """

    key: str
    settings: dict[str, str]
    guards: str
    metadata: StitchedMetadata | None
    recipe: str
    code: bytes | None


class Part(Struct, frozen=True):
    """precompiled/<id>.bin, which only the release that wrote it reads."""

    graphs: tuple[SavedGraph, ...] = ()
    binaries: compiled_code.Binaries = compiled_code.Binaries()

    def encode(self) -> bytes:
        return zlib.compress(msgspec.msgpack.encode(self))


class PrecompiledCompiler(Compiler):
    """Takes a graph's code from the part where that fits, and compiles from source where not."""

    def __init__(self, model: Callable[..., Any], bundle: Bundle, options: LoadOptions, part: Part) -> None:
        super().__init__(model, bundle, options)
        self._part = part

    def plain(self, graph: DynamoGraph) -> Compiled:
        _, code = self._find(graph, stitched=False)
        if code is None:
            return super().plain(graph)
        self._loaded(graph, None)
        return code

    def stitched(self, graph: DynamoGraph) -> tuple[StitchedMetadata, Compiled | None]:
        metadata, code = self._find(graph, stitched=True)
        if metadata is None:
            return super().stitched(graph)
        if code is None:
            return metadata, None
        self._loaded(graph, metadata)
        run = self._with_prepared_inputs(graph, code, metadata)
        return metadata, bind_directly(in_order(run, metadata.order)) if metadata.direct else self._read(graph)[0].bind(
            run
        )

    def _find(self, graph: DynamoGraph, stitched: bool) -> tuple[StitchedMetadata | None, Compiled | None]:
        """Neither, and a reason in `graph`, if nothing that was saved fits."""
        self._identify(graph)
        graph.not_precompiled = graph.not_precompiled or _UNKNOWN
        for saved in (x for x in self._part.graphs if x.key == graph.key and (x.metadata is not None) == stitched):
            ours, theirs = graph.settings, saved.settings
            if changed := sorted(name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name)):
                graph.not_precompiled = f"these differ from the build's: {', '.join(changed[:5])}"
            elif saved.recipe != self._recipe(graph, saved.metadata):
                graph.not_precompiled = _OTHER_REPLACEMENTS
            # The key stands for the fingerprint, so a trace is needed only for the wrapper that some graphs run in.
            # It comes before the guards, since torch leaves out a slice once it knows the bounds of a size.
            elif not saved.metadata or saved.metadata.direct or self._read(graph)[2] == saved.metadata.fingerprint:
                try:
                    if graph_identity.guards_hold(saved.guards, graph.inputs):
                        code, graph.not_precompiled = self._restore(saved, self._config_for(graph)), ""
                        return saved.metadata, code
                    graph.not_precompiled = "its code is for other sizes"
                except Exception as error:  # noqa: BLE001 - whatever it is, the source still works
                    graph.not_precompiled = f"its code did not load ({_brief(error)})"
        return None, None

    def _identify(self, graph: DynamoGraph) -> None:
        """Only once, and before any tracing, which may fix a size that Dynamo left open."""
        if graph.key or graph.not_precompiled:
            return
        try:
            gpu = next((x.device for x in graph.inputs if isinstance(x, torch.Tensor) and x.is_cuda), None)
            precision = environment(gpu or torch.device("cpu")).precision
            graph.settings = graph_identity.settings(self._config_for(graph), precision, on_gpu=gpu is not None)
            graph.key = graph_identity.graph_key(graph.module, graph.inputs, set(map(id, owned_tensors(self.model))))
        except NotPortable as error:
            graph.not_precompiled = str(error)
        except Exception as error:  # noqa: BLE001 - whatever it is, the source still works
            graph.not_precompiled = f"it could not be identified ({_brief(error)})"

    def _recipe(self, graph: DynamoGraph, metadata: StitchedMetadata | None) -> str:
        if metadata is None or (placements := graph.placements.get(metadata.fingerprint)) is None:
            return ""
        used = {placement.replacement: self.replacements[placement.replacement] for placement in placements}
        sources = [(x.source, sorted(x.config.items()), sorted(x.autotune.items())) for x in used.values()]
        sites = [(p.replacement, p.nodes, p.inputs, p.outputs) for p in placements]
        sizes = graph.call_range and (graph.call_range.pattern, graph.call_range.bounds)
        return hashlib.sha256(repr((sources, sites, sizes, self.store.frozen)).encode()).hexdigest()

    def _restore(self, saved: SavedGraph, config: dict[str, Any]) -> Compiled | None:
        # A stitched graph has its casts written out.
        with autocast_off() if saved.metadata else contextlib.nullcontext():
            return compiled_code.restore(saved.code, config, self._part.binaries) if saved.code else None

    def _loaded(self, graph: DynamoGraph, metadata: StitchedMetadata | None) -> None:
        self.counts["precompiled"] += 1
        _log.info("Loaded %s from precompiled code in %.1f s", describe(metadata), time.perf_counter() - graph.started)


def compiler_for(model: Callable[..., Any], file: BundleFile, device: torch.device, options: LoadOptions) -> Compiler:
    """One that compiles from source and says why, unless the bundle is trusted and has a part for this machine."""
    part = _installed_part(file.bundle, file.sha256 in options.trusted, device)
    if isinstance(part, str):
        compiler = Compiler(model, file.bundle, options)
        add_reason(compiler.not_precompiled, f"The bundle's precompiled code is not used, because {part}")
        return compiler
    compiler = PrecompiledCompiler(model, file.bundle, options, part)
    if left_out := ", ".join(sorted(file.bundle.sources.keys() & set(options.exclude))):
        reason = f"Graphs that held {left_out} are compiled from source, because of `exclude`."
        add_reason(compiler.not_precompiled, reason)
    return compiler


def _installed_part(bundle: Bundle, trusted: bool, device: torch.device) -> Part | str:
    """This machine's part, with its binaries unpacked; or why there is none."""
    if not trusted:
        return "it holds pickles, which are read only if kopt.load is given sha256= or trusted_keys=."
    here = machine(device)
    found = sorted(((differences(there, here), code) for there, code in parts(bundle)), key=lambda x: len(x[0]))
    if not found:
        return f"kopt {VERSION} cannot read it. {_RENEW}"
    changed, code = found[0]
    if changed:
        return f"it is for another machine: {'; '.join(changed)}. {_RENEW}"
    try:
        part = msgspec.msgpack.decode(zlib.decompress(code), type=Part)
    except (zlib.error, msgspec.DecodeError) as error:
        return f"kopt {VERSION} cannot read it ({error}). {_RENEW}"
    try:
        compiled_code.install(part.binaries, device)
    except OSError as error:
        return f"it cannot be unpacked ({error}). Point TORCHINDUCTOR_CACHE_DIR to a folder that is writable."
    except Exception as error:  # noqa: BLE001 - whatever it is, the source still works
        return f"it cannot be unpacked ({_brief(error)})."
    return part


def machine(device: torch.device, cpu_code: bool = True) -> Machine:
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    return Machine(environment(device), python, VERSION, _processor() if cpu_code else "")


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error)[:200]}"


def _processor() -> str:
    """Inductor compiles C++ for every feature of the CPU that it runs on."""
    lines: Sequence[str] = []
    with contextlib.suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    features = next((line.partition(":")[2] for line in lines if line.startswith(("flags", "Features"))), "")
    return hashlib.sha256(repr((platform.machine(), sorted(features.split()))).encode()).hexdigest()[:8]
