"""Reading a .kopt file, which runs nothing from the bundle."""

import hashlib
import os
import stat
from collections.abc import Sequence

from msgspec import Struct

from kopt.bundle.container import MAX_BYTES, Container, check_limit
from kopt.bundle.members import from_members
from kopt.bundle.schema import Bundle
from kopt.errors import BundleError

Path = str | os.PathLike[str]


class BundleFile(Struct, frozen=True):
    """A bundle, with facts of the file that it came from. `signed_by` is the id of the key that the file names."""

    bundle: Bundle
    sha256: str
    format: int
    path: str
    signed_by: str | None = None


def read_bundle(path: Path, sha256: str | None = None, trusted: Sequence[bytes] | None = None) -> BundleFile:
    """Raises BundleError unless the file is sound, and has the digest and one of the signers that are asked for."""
    return open_bundle(os.fspath(path), sha256, trusted)[0]


def open_bundle(path: str, sha256: str | None, trusted: Sequence[bytes] | None) -> tuple[BundleFile, Container]:
    try:
        # Read once, so that the bytes that are parsed are the bytes that were hashed.
        data = _read(path)
        digest = hashlib.sha256(data).hexdigest()
        if sha256 is not None and digest != sha256.strip().lower():
            raise BundleError(f"its SHA-256 digest is {digest}, not the pinned {sha256!r}. Check the file or the pin.")
        container = Container(data)
        signed_by = None
        if trusted is not None or "signature" in container.members:
            from kopt.bundle.signing import check_signature, claimed_signer

            if trusted is not None:
                check_signature(container, trusted)
            signed_by = claimed_signer(container)
        bundle, version = from_members(container)
        return BundleFile(bundle, digest, version, path, signed_by), container
    except BundleError as error:
        raise BundleError(f"Cannot open the bundle {path}: {error}") from None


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
        raise BundleError(f"{cause_of(error)}. Check the path and its permissions.") from None


def cause_of(error: Exception) -> str:
    return error.strerror.lower() if isinstance(error, OSError) and error.strerror else str(error)
