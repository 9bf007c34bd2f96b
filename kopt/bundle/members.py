"""Reading a bundle from its named members, under the rules that tie them together."""

import hashlib
import re
from collections import Counter
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from kopt.bundle.container import MAX_BYTES, MAX_MANIFEST_BYTES, MAX_SOURCE_BYTES, REBUILD, Container
from kopt.bundle.schema import FORMAT_VERSION, BuildRecord, Bundle, CoveredCall, Evidence, Manifest, Stitch
from kopt.bundle.sizes import agree, within
from kopt.errors import BundleError
from kopt.version import VERSION

REPLACEMENT_ID = "[a-z0-9_-]{1,128}"

PRECOMPILED = "precompiled/"
_T = TypeVar("_T")
_EVIDENCE = re.compile(r"evidence/[0-9]+\.json")


class CompileArguments(Struct, frozen=True, forbid_unknown_fields=True):
    """The arguments that a bundle may give torch.compile."""

    mode: str | None = None
    options: dict[str, Any] | None = None
    fullgraph: bool | None = None
    dynamic: bool | None = None


class _Version(Struct, frozen=True):
    """All that every format's manifest has in common."""

    format: int


def from_members(container: Container) -> tuple[Bundle, int]:
    """The bundle and its format version."""
    manifest = _manifest(container)
    container.check_entries()
    if unlisted := container.members.keys() - manifest.members.keys() - {"manifest.json", "signature"}:
        raise BundleError(f"member {min(unlisted)!r} is not listed in the manifest. {REBUILD}")
    # Everything is checked before anything is kept, so that a refusal takes little memory.
    for name, digest in sorted(manifest.members.items(), key=lambda item: item[0].startswith(PRECOMPILED)):
        _verify(container, name, digest)
    members = dict.fromkeys(manifest.members)

    def take(name: str) -> bytearray:
        if name not in members:
            raise BundleError(f"member {name!r} is missing. {REBUILD}")
        del members[name]
        return container.read(name)

    stitch = _decode("stitch.json", take("stitch.json"), Stitch)
    build = _decode("evidence/build.json", take("evidence/build.json"), BuildRecord)
    numbered = [f"evidence/{n}.json" for n in range(sum(1 for name in members if _EVIDENCE.fullmatch(name)))]
    evidence = tuple(_decode(name, take(name), Evidence) for name in numbered)
    ids = [replacement.id for replacement in stitch.replacements]
    check_ids(ids)
    sources = {name: _text(name, take(f"kernels/{name}.py")) for name in ids}
    if unused := [name for name in members if not name.startswith(PRECOMPILED)]:
        raise BundleError(f"member {unused[0]!r} is not one that the stitch map or the format names. {REBUILD}")
    _check_stitch(stitch)
    _check_evidence(evidence, len(stitch.calls))
    precompiled = {name.removeprefix(PRECOMPILED): bytes(container.read(name)) for name in members}
    return Bundle(stitch, sources, evidence, build, precompiled), manifest.format


def _manifest(container: Container) -> Manifest:
    content = container.read("manifest.json", MAX_MANIFEST_BYTES)
    version = _decode("manifest.json", content, _Version).format
    if version > FORMAT_VERSION:
        found = f"it has the newer format {version}, and kopt {VERSION} reads up to {FORMAT_VERSION}"
        raise BundleError(f"{found}. Upgrade kopt.")
    if version < 1:
        raise BundleError(f"its format is {version}, and formats start at 1. {REBUILD}")
    return _decode("manifest.json", content, Manifest)


def _verify(container: Container, name: str, expected: str) -> None:
    digest = hashlib.sha256()
    for chunk in container.chunks(name, MAX_SOURCE_BYTES if name.startswith("kernels/") else MAX_BYTES):
        digest.update(chunk)
    if (found := digest.hexdigest()) != expected:
        mismatch = f"its SHA-256 digest is {found}, and the manifest says {expected[:64]!r}"
        raise BundleError(f"member {name!r} was altered: {mismatch}. {REBUILD}")


def _decode(name: str, content: bytearray, kind: type[_T]) -> _T:
    try:
        return msgspec.json.decode(content, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BundleError(f"member {name!r} does not fit the schema ({error}). {REBUILD}") from None


def _text(replacement: str, content: bytearray) -> str:
    try:
        return content.decode()
    except UnicodeDecodeError as error:
        raise BundleError(f"the source of {replacement!r} is not UTF-8 ({error}). {REBUILD}") from None


def check_ids(ids: list[str]) -> None:
    for name, count in Counter(ids).items():
        if not re.fullmatch(REPLACEMENT_ID, name):
            raise BundleError(f"the replacement id {name[:200]!r} does not match {REPLACEMENT_ID}. {REBUILD}")
        if count > 1:
            raise BundleError(f"{count} replacements have the id {name!r}, which must be unique. {REBUILD}")


def _check_stitch(stitch: Stitch) -> None:
    try:
        msgspec.convert(stitch.compile, CompileArguments)
    except msgspec.ValidationError as error:
        allowed = ", ".join(CompileArguments.__struct_fields__)
        raise BundleError(f"a compile argument is not allowed ({error}); the known are {allowed}. {REBUILD}") from None
    for call in stitch.calls:
        _check_sizes(call)
    ids = {replacement.id for replacement in stitch.replacements}
    for placement in (each for call in stitch.calls for graph in call.graphs for each in graph.placements):
        if placement.replacement not in ids:
            raise BundleError(f"a placement names {placement.replacement!r}, which is no replacement. {REBUILD}")
        if (lowest := min((0, *placement.nodes, *placement.inputs, *placement.outputs))) < 0:
            found = f"a placement of {placement.replacement!r} names node {lowest}"
            raise BundleError(f"{found}, and nodes count from 0. {REBUILD}")


def _check_sizes(call: CoveredCall) -> None:
    tensors = [argument.tensor for argument in call.arguments if argument.tensor]
    sound = all(len(x.shape) == len(x.stride) for x in tensors)
    try:
        sound &= agree(call.arguments, call.bounds)
    except ValueError as error:
        raise BundleError(f"a size is malformed: {error}. {REBUILD}") from None
    gated = call.example.sizes if call.example else ()
    sound &= all(sizes.keys() == {x.name for x in call.bounds} and within(call.bounds, sizes) for sizes in gated)
    if not sound:
        raise BundleError(f"a call's shapes and strides do not agree with its bounds. {REBUILD}")


def _check_evidence(evidence: tuple[Evidence, ...], calls: int) -> None:
    for gate in (gate for each in evidence for gate in each.gates):
        if gate.call is not None and not 0 <= gate.call < calls:
            raise BundleError(f"a {gate.gate} gate names call {gate.call}, and there are {calls} calls. {REBUILD}")
