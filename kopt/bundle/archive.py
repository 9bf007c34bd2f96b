"""Reading and writing .kopt files. Reading runs nothing from the bundle."""

import contextlib
import errno
import glob
import hashlib
import os
import secrets
import stat
import time
import zipfile
from collections.abc import Sequence

from msgspec import Struct

from kopt.bundle.container import MAX_BYTES, ZIP_ERRORS, Container, check_limit, pack
from kopt.bundle.members import from_members, to_members
from kopt.bundle.schema import Bundle
from kopt.bundle.signing import Signer, check_signature, claimed_signer
from kopt.errors import BundleError, ResourceError, UsageError

Path = str | os.PathLike[str]

# What follows the 30 bytes of the first member's header. A bundle that was cut short still has it.
_OPENING = b'manifest.json{"format":'


class Opened(Struct, frozen=True):
    """A bundle, with facts of the file that it came from. `signed_by` is the id of the key that the file names."""

    bundle: Bundle
    sha256: str
    format: int
    path: str
    signed_by: str | None = None


def read_bundle(path: Path, sha256: str | None = None, trusted: Sequence[bytes] | None = None) -> Opened:
    """Raises BundleError unless the file is sound, and has the digest and one of the signers that are asked for."""
    return _open(os.fspath(path), sha256, trusted)[0]


def sign_bundle(path: Path, signer: Signer, output: Path) -> None:
    """Members keep their bytes, so that fields which this release does not know survive."""
    container = _open(os.fspath(path), None, None)[1]
    members = {name: bytes(container.read(name)) for name in container.members if name != "signature"}
    _write(os.fspath(output), pack(members | {"signature": signer.sign(members["manifest.json"])}))


def _open(path: str, sha256: str | None, trusted: Sequence[bytes] | None) -> tuple[Opened, Container]:
    try:
        # Read once, so that the bytes that are parsed are the bytes that were hashed.
        data = _read(path)
        digest = hashlib.sha256(data).hexdigest()
        if sha256 is not None and digest != sha256.strip().lower():
            raise BundleError(f"its SHA-256 digest is {digest}, not the pinned {sha256!r}. Check the file or the pin.")
        container = Container(data)
        if trusted is not None:
            check_signature(container, trusted)
        bundle, version = from_members(container)
        return Opened(bundle, digest, version, path, claimed_signer(container)), container
    except BundleError as error:
        raise BundleError(f"Cannot open the bundle {path}: {error}") from None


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
        raise ResourceError(f"Cannot write the bundle {path}: {_cause(error)}. Check the disk and folder.") from None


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
            raise ResourceError(f"Cannot write the bundle {path}: {_cause(error)}. Free some space.") from None
        remedy = "Name a file in a folder that you can write to."
        raise UsageError(f"Cannot write the bundle {path}: {_cause(error)}. {remedy}") from None


def _read(path: str) -> bytes:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise BundleError("it is a directory or a special file. Name a file that `kopt build` wrote.")
        check_limit("its size in bytes", status.st_size, MAX_BYTES)
        with open(path, "rb") as file:
            return file.read()
    except FileNotFoundError:
        raise BundleError("the file does not exist. Check the path, or make it with `kopt build`.") from None
    except (OSError, ValueError) as error:
        raise BundleError(f"{_cause(error)}. Check the path and its permissions.") from None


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


def _cause(error: Exception) -> str:
    return error.strerror.lower() if isinstance(error, OSError) and error.strerror else str(error)
