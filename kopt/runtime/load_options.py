"""`kopt.load`'s arguments, as a loaded model and its copies keep them."""

import os
from typing import Any, Literal

from msgspec import Struct, structs

from kopt.bundle.container import Container
from kopt.bundle.members import from_members
from kopt.bundle.reader import BundleFile

OnMiss = Literal["compile", "eager", "raise"]


class LoadOptions(Struct, frozen=True):
    """With no `bundles`, kopt is disabled. `trusted` holds the digests of those that were pinned or signed."""

    bundles: tuple[BundleFile, ...] = ()
    trusted: tuple[str, ...] = ()
    strict: bool = False
    on_miss: OnMiss = "compile"
    exclude: tuple[str, ...] = ()
    frozen: bool = False

    @property
    def has_workload(self) -> bool:
        return any(file.bundle.stitch.workload for file in self.bundles)

    def to_plain(self) -> dict[str, Any]:
        """For a pickle, which a later release must read: builtins only, and each bundle in its file format."""
        from kopt.bundle.writer import pack, to_members

        stored = [(pack(to_members(file.bundle)), file.sha256, file.path) for file in self.bundles]
        return structs.asdict(self) | {"bundles": stored}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "LoadOptions":
        files = []
        for data, sha256, path in plain["bundles"]:
            bundle, version = from_members(Container(data))
            files.append(BundleFile(bundle, sha256, version, path))
        return structs.replace(cls(**plain), bundles=tuple(files))


def is_disabled() -> bool:
    return os.environ.get("KOPT_DISABLE", "").lower() in ("1", "true", "yes")
