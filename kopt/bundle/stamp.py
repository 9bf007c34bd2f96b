"""Writing a copy of a bundle with more evidence, and what that means for its signature."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import structs

from kopt.bundle.compat import reasons_against
from kopt.bundle.reader import BundleFile, Path, read_bundle
from kopt.bundle.schema import Bundle, Evidence
from kopt.bundle.signing import Key, Signer, key_id
from kopt.bundle.writer import check_writable, write_bundle
from kopt.errors import UsageError


@dataclass(frozen=True)
class Stamp:
    path: str
    signer: Signer | None = None
    drop_signature: bool = False

    def open(self, source: str) -> BundleFile:
        """The bundle to stamp. Raises, before any long work, if the copy could not be written."""
        opened = read_bundle(source)
        check_writable(self.path)
        if not opened.signed_by or self.drop_signature:
            return opened
        if self.signer is None or key_id(self.signer.public) != opened.signed_by:
            raise UsageError(
                f"{source} is signed by the key {opened.signed_by}, and a stamp would break the signature. "
                "Give --key with that private key, or --drop-signature."
            )
        return read_bundle(source, trusted=[self.signer.public])

    def write(self, bundle: Bundle, evidence: Evidence) -> None:
        write_bundle(structs.replace(bundle, evidence=with_stamp(bundle.evidence, evidence)), self.path, self.signer)


def stamp_for(path: Path | None, key: Key | None, drop_signature: bool) -> Stamp | None:
    if path is None and (key is not None or drop_signature):
        raise UsageError("--key and --drop-signature are for the stamped copy. Add --stamp -o NEW, or leave them out.")
    if key is not None and drop_signature:
        raise UsageError("--key signs the copy, and --drop-signature leaves it unsigned. Give one of them.")
    return None if path is None else Stamp(os.fspath(path), None if key is None else Signer(key), drop_signature)


def with_stamp(evidence: Sequence[Evidence], new: Evidence) -> tuple[Evidence, ...]:
    """`new` takes the place of earlier stamps from the same kind of machine. The build's own evidence always stays."""

    def superseded(old: Evidence) -> bool:
        alike = old.environment.name == new.environment.name and not reasons_against(old, new.environment).keys() - {
            "a gate"
        }
        return alike and _timed(new) >= _timed(old)

    return (*evidence[:1], *(old for old in evidence[1:] if not superseded(old)), new)


def _timed(evidence: Evidence) -> bool:
    return any(gate.gate == "speed" and gate.status == "passed" for gate in evidence.gates)
