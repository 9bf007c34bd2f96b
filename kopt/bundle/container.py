"""The ZIP layer: members as bytes, within the limits. Limits are part of the format: they may rise, and never fall."""

import io
import stat
import struct
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from kopt.errors import BundleError

MAX_BYTES = 128 << 20
MAX_JSON_BYTES = 32 << 20
MAX_MANIFEST_BYTES = 8 << 20
MAX_SOURCE_BYTES = 1 << 20
MAX_MEMBERS = 20_000
MAX_NESTING = 32

REBUILD = "Copy the bundle again, or rebuild it."

_CHUNK = 1 << 17
_SIGNED_BRACKETS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
# zipfile has no common base for what a damaged archive makes it raise.
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, OverflowError, RuntimeError, ValueError)


def check_limit(what: str, found: int, limit: int) -> None:
    if found > limit:
        raise BundleError(f"{what} is {found:,}, and the limit is {limit:,}. Build it for fewer example inputs.")


class Container:
    """An archive in memory. Opening it expands nothing."""

    def __init__(self, data: bytes) -> None:
        check_limit("its size in bytes", len(data), MAX_BYTES)
        if not data.startswith(b"PK\x03\x04"):
            found = f"starts with {data[:16]!r}" if data else "is empty"
            raise BundleError(f"it is not a ZIP archive: it {found}. Name a file that `kopt build` wrote.")
        # Counted before zipfile reads the directory, which takes seconds and gigabytes for a million entries.
        check_limit("its member count", data.count(b"PK\x01\x02"), MAX_MEMBERS)
        with _reading("its directory"):
            self._archive = zipfile.ZipFile(io.BytesIO(data))
        self._entries = self._archive.infolist()
        self.members = {entry.orig_filename: entry for entry in self._entries}

    def check_entries(self) -> None:
        for name, count in Counter(entry.orig_filename for entry in self._entries).items():
            if count > 1:
                raise BundleError(f"it has a duplicate member {name!r}. {REBUILD}")
            if name.startswith("/") or ".." in name.split("/") or "\\" in name or ":" in name:
                raise BundleError(f"the path of member {name!r} escapes the archive. {REBUILD}")
            kind = stat.S_IFMT(self.members[name].external_attr >> 16)
            if kind not in (0, stat.S_IFREG) or name.endswith("/"):
                found = "a link" if kind == stat.S_IFLNK else "a folder or a special file"
                raise BundleError(f"member {name!r} is {found}, and only plain files are allowed. {REBUILD}")
        check_limit("its expanded size in bytes", sum(entry.file_size for entry in self._entries), MAX_BYTES)
        in_json = sum(entry.file_size for entry in self._entries if entry.orig_filename.endswith(".json"))
        check_limit("the expanded size of its JSON in bytes", in_json, MAX_JSON_BYTES)

    def read(self, name: str, limit: int = MAX_BYTES) -> bytearray:
        content = bytearray()
        for chunk in self.chunks(name, limit):
            content += chunk
        return content

    def chunks(self, name: str, limit: int = MAX_BYTES) -> Iterator[bytes]:
        if name not in self.members:
            raise BundleError(f"member {name!r} is missing. {REBUILD}")
        entry = self.members[name]
        check_limit(f"the expanded size of {name!r} in bytes", entry.file_size, limit)
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            method = entry.compress_type
            raise BundleError(f"member {name!r} has compression method {method}, not store or deflate. {REBUILD}")
        nesting = _Nesting()
        # In chunks, zipfile stops at the declared size, however much the stream would expand to.
        with _reading(f"member {name!r}"), self._archive.open(entry) as stream:
            while chunk := stream.read(_CHUNK):
                if name.endswith(".json") and nesting.deepest(chunk) > MAX_NESTING:
                    raise BundleError(f"the nesting in {name!r} is over the limit of {MAX_NESTING} levels. {REBUILD}")
                yield chunk


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except ZIP_ERRORS as error:
        raise BundleError(f"it is truncated or damaged: {what} cannot be read ({error}). {REBUILD}") from None


class _Nesting:
    """Follows the depth of JSON text from chunk to chunk, without parsing it."""

    def __init__(self) -> None:
        self.depth = 0
        self.in_string = False
        self.escape = b""

    def deepest(self, chunk: bytes) -> int:
        import numpy as np  # without it, the largest hostile member takes seconds

        text = (self.escape + chunk).replace(b"\\\\", b"")
        self.escape = b"\\" if text.endswith(b"\\") else b""
        marks = np.frombuffer(b"\0" + text.replace(b'\\"', b"").translate(_SIGNED_BRACKETS, _NOT_STRUCTURE), np.int8)
        quotes = marks == ord('"')
        inside = np.logical_xor.accumulate(quotes) ^ self.in_string
        depths = (marks * ~(inside | quotes)).cumsum(dtype=np.int32)
        deepest = self.depth + int(depths.max())
        self.in_string, self.depth = bool(inside[-1]), self.depth + int(depths[-1])
        return deepest
