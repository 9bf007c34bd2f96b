"""Writing .kopt files, whole or not at all."""

import contextlib
import errno
import glob
import hashlib
import io
import os
import secrets
import stat
import time
import zipfile

import msgspec
from msgspec import Struct

from kopt.bundle.container import ZIP_ERRORS, Container
from kopt.bundle.members import PRECOMPILED, check_ids, from_members
from kopt.bundle.reader import Path, cause_of, open_bundle
from kopt.bundle.schema import FORMAT_VERSION, Bundle, Manifest, Stitch
from kopt.bundle.signing import Signer
from kopt.errors import BundleError, ResourceError, UsageError
from kopt.version import VERSION

# What follows the 30 bytes of the first member's header. A bundle that was cut short still has it.
_OPENING = b'manifest.json{"format":'


def sign_bundle(path: Path, signer: Signer, output: Path) -> None:
    """Members keep their bytes, so that fields which this release does not know survive."""
    container = open_bundle(os.fspath(path), None, None)[1]
    members = {name: bytes(container.read(name)) for name in container.members if name != "signature"}
    _write(os.fspath(output), pack(members | {"signature": signer.sign(members["manifest.json"])}))


def write_bundle(bundle: Bundle, path: Path, signer: Signer | None = None) -> str:
    """Returns the file's SHA-256. Whatever happens, `path` holds either all of the old file or all of the new."""
    path = os.fspath(path)
    try:
        members = to_members(bundle)
        data = pack(members | ({"signature": signer.sign(members["manifest.json"])} if signer else {}))
        stored, _ = from_members(Container(data))
        for given, kept in zip(bundle.stitch.replacements, stored.stitch.replacements, strict=True):
            if given.config != kept.config:
                raise BundleError(f"JSON cannot hold the config {given.config} of {given.id!r}. Use finite numbers.")
    except BundleError as error:
        raise BundleError(f"Cannot write the bundle {path}: {error}") from None
    _write(path, data)
    return hashlib.sha256(data).hexdigest()


def _write(path: str, data: bytes) -> None:
    try:
        _replace(os.path.realpath(path), data)
    except OSError as error:
        raise ResourceError(f"Cannot write the bundle {path}: {cause_of(error)}. Check the disk and folder.") from None


def check_writable(path: Path) -> None:
    """Raises UsageError if a bundle could not be written there, so that a build fails before its long work."""
    path = os.fspath(path)
    try:
        target = os.path.realpath(path)
        with contextlib.suppress(FileNotFoundError):
            _check_replaceable(target)
        if path.endswith(os.sep):
            raise OSError("it names a directory")
        if not os.path.isdir(folder := os.path.dirname(target)):
            raise OSError(f"the folder {folder} does not exist")
        # Permission bits do not show a read-only mount or a quota; making a file does.
        probe = _temporary(target)
        open(probe, "xb").close()
        os.unlink(probe)
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise ResourceError(f"Cannot write the bundle {path}: {cause_of(error)}. Free some space.") from None
        remedy = "Name a file in a folder that you can write to."
        raise UsageError(f"Cannot write the bundle {path}: {cause_of(error)}. {remedy}") from None


def _replace(target: str, data: bytes) -> None:
    with contextlib.suppress(FileNotFoundError):
        _check_replaceable(target)
    _remove_abandoned(os.path.dirname(target))
    temporary = _temporary(target)
    try:
        with open(temporary, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)
    # The new file is in place by now, and some file systems cannot sync a folder.
    with contextlib.suppress(OSError):
        folder = os.open(os.path.dirname(target), os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _check_replaceable(target: str) -> None:
    status = os.stat(target)
    if not stat.S_ISREG(status.st_mode):
        raise OSError("it is a directory" if stat.S_ISDIR(status.st_mode) else "it is a special file")
    if status.st_size and not _looks_like_bundle(target):
        raise UsageError(
            f"The bundle would overwrite {target}, which is not a bundle. Give another name, or delete it."
        )


def _looks_like_bundle(path: str) -> bool:
    """A damaged one counts, since building it again is the remedy. So does one that another tool has repacked."""
    with open(path, "rb") as file:
        if file.read(30 + len(_OPENING))[30:] == _OPENING:
            return True
        try:
            return {"manifest.json", "stitch.json"} <= set(zipfile.ZipFile(file).namelist())
        except ZIP_ERRORS:
            return False


def _temporary(target: str) -> str:
    return os.path.join(os.path.dirname(target), f".kopt-{secrets.token_hex(8)}.tmp")


def _remove_abandoned(folder: str) -> None:
    """What writers that were killed left. No live one takes an hour."""
    for name in glob.glob(f".kopt-{'[0-9a-f]' * 16}.tmp", root_dir=folder):
        with contextlib.suppress(OSError):
            if time.time() - os.lstat(path := os.path.join(folder, name)).st_mtime > 3600:
                os.unlink(path)


def to_members(bundle: Bundle) -> dict[str, bytes]:
    """The manifest first, then the rest by name."""
    check_ids(list(bundle.sources))
    try:
        members = {"stitch.json": _encode(bundle.stitch), "evidence/build.json": _encode(bundle.build)}
        members |= {f"evidence/{n}.json": _encode(evidence) for n, evidence in enumerate(bundle.evidence)}
        members |= {f"kernels/{name}.py": source.encode() for name, source in bundle.sources.items()}
    except (TypeError, UnicodeEncodeError) as error:
        raise BundleError(f"it holds a value that cannot be stored ({error}). Use JSON values and UTF-8.") from None
    members |= {PRECOMPILED + name: content for name, content in bundle.precompiled.items()}
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in members.items()}
    manifest = Manifest(_least_format(bundle.stitch), VERSION, digests)
    return {"manifest.json": _encode(manifest), **dict(sorted(members.items()))}


def _least_format(stitch: Stitch) -> int:
    """So that servers need an upgrade only for a bundle that an older release would misread."""
    newer = any(call.bounds or any(argument.inner for argument in call.arguments) for call in stitch.calls)
    placements = (one for call in stitch.calls for graph in call.graphs for one in graph.placements)
    writes = any(not set(one.inputs).isdisjoint(one.outputs) for one in placements)
    return FORMAT_VERSION if stitch.workload or newer or writes else 1


def _encode(value: Struct) -> bytes:
    return msgspec.json.encode(value, order="deterministic") + b"\n"


def pack(members: dict[str, bytes]) -> bytes:
    """Members are stored, because deflate's output differs between zlib's implementations."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            info = zipfile.ZipInfo(name, date_time=(1980, 1, 1, 0, 0, 0))
            info.create_system = 3
            info.external_attr = (stat.S_IFREG | 0o644) << 16
            archive.writestr(info, content)
    return buffer.getvalue()
