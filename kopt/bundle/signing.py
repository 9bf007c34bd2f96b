"""Ed25519 signatures. One covers the manifest's bytes, and the manifest holds every other member's digest."""

import hashlib
import os
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from kopt.bundle.container import MAX_MANIFEST_BYTES, REBUILD, Container
from kopt.errors import BundleError, UsageError

# A PEM file's path, or its content.
Key = str | bytes | os.PathLike[str]

_MAX_BYTES = 4096
_PURPOSE = b"kopt bundle\0"  # so that nothing else signed with the key can pass for a manifest


class Signature(Struct, frozen=True):
    """The member `signature`: the signer's public key and the signature, in hex."""

    algorithm: Literal["ed25519"]
    key: Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
    signature: Annotated[str, Meta(pattern=r"\A[0-9a-f]{128}\Z")]


class Signer:
    def __init__(self, key: Key) -> None:
        self._key = _load(key, private=True)
        self.public: bytes = self._key.public_key().public_bytes_raw()

    def sign(self, manifest: bytes) -> bytes:
        signature = Signature("ed25519", self.public.hex(), self._key.sign(_PURPOSE + manifest).hex())
        return msgspec.json.encode(signature) + b"\n"


def public_keys(keys: Key | Iterable[Key]) -> list[bytes]:
    listed = [keys] if isinstance(keys, str | bytes | os.PathLike) else list(keys)
    if not listed:
        raise UsageError("trusted_keys is empty, so no bundle could load. Give a public key, or leave it out.")
    return [_load(key, private=False).public_bytes_raw() for key in listed]


def key_id(public: bytes) -> str:
    return hashlib.sha256(public).hexdigest()[:16]


def claimed_signer(container: Container) -> str | None:
    """The id of the key that the bundle names, unchecked."""
    signature = _read(container)
    return key_id(bytes.fromhex(signature.key)) if signature else None


def check_signature(container: Container, trusted: Iterable[bytes]) -> None:
    """Parses nothing but the archive's directory and the signature."""
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    if (signature := _read(container)) is None:
        raise BundleError("it is not signed, and trusted_keys was given. Sign it with `kopt sign`.")
    if (public := bytes.fromhex(signature.key)) not in trusted:
        found = f"it is signed by the key {key_id(public)}, and the trusted are {', '.join(map(key_id, trusted))}"
        raise BundleError(f"{found}. Sign it with a trusted key, or trust that one.")
    manifest = bytes(container.read("manifest.json", MAX_MANIFEST_BYTES))
    try:
        Ed25519PublicKey.from_public_bytes(public).verify(bytes.fromhex(signature.signature), _PURPOSE + manifest)
    except InvalidSignature:
        raise BundleError("it was altered after it was signed. Do not use it; get the bundle again.") from None


def _read(container: Container) -> Signature | None:
    if "signature" not in container.members:
        return None
    try:
        return msgspec.json.decode(container.read("signature", _MAX_BYTES), type=Signature)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BundleError(f"its signature is malformed ({error}). {REBUILD}") from None


def _load(key: Key, private: bool) -> Any:
    try:
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives import serialization
        from cryptography.hazmat.primitives.asymmetric import ed25519
    except ImportError:
        raise UsageError("Signatures need the `cryptography` package. Install kopt with its `sign` extra.") from None
    name, pem = _pem(key)
    make = "openssl genpkey -algorithm ed25519 -out key.pem" if private else "openssl pkey -in key.pem -pubout"
    try:
        found = serialization.load_pem_private_key(pem, None) if private else serialization.load_pem_public_key(pem)
    except TypeError:
        raise UsageError(f"{name} is encrypted. Pass it decrypted: --key <(openssl pkey -in key.pem)") from None
    except (ValueError, UnsupportedAlgorithm):
        found = None
    if not isinstance(found, ed25519.Ed25519PrivateKey | ed25519.Ed25519PublicKey):
        kind = "private" if private else "public"
        raise UsageError(f"{name} is not an Ed25519 {kind} key in PEM. To make one: {make}")
    return found


def _pem(key: Key) -> tuple[str, bytes]:
    """How an error may name the key, which never quotes its content; and that content."""
    if not isinstance(key, str | bytes | os.PathLike):
        raise UsageError(f"A key is a {type(key).__name__}. Give a PEM file's path, or its text.")
    if isinstance(key, bytes) or "-----BEGIN" in str(key):
        return "The key", key if isinstance(key, bytes) else str(key).encode(errors="replace")
    try:
        with open(key, "rb") as file:
            return f"The key {key}", file.read(1 << 16)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"Cannot read the key {key}: {cause}. Check the path.") from None
