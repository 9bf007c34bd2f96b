"""Telling a full disk from a fault of the model or of a candidate. Compilers report one as a failure to compile."""

import errno
import os
import re
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path

from kopt.errors import ResourceError

REPLACEMENT = "<replacement "
FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_WORDS = re.compile("No space left on device|Disk quota exceeded|File too large|File size limit exceeded")
# A compiler that fails deletes its partial output, so a disk that was full has a little room again.
_LEAST_BYTES = 4 << 20


def disk_fault(error: BaseException | None, *folders: Path) -> ResourceError | None:
    """What to raise instead of a failure that a full disk explains. `folders` are tried beside the compilers'."""
    chain = list(_chain(error))
    if known := next((link for link in chain if isinstance(link, ResourceError)), None):
        return known
    places = {**dict.fromkeys(map(str, folders), "--work-dir"), **_compilers_folders()}
    for folder, setting in places.items():
        if cause := _why_full(folder):
            return ResourceError(
                f"Cannot write in {folder}: {cause}. Free some space, or move it with {setting}. Then run again."
            )
    for link in () if any(map(_from_candidate, chain)) else chain:
        if found := _WORDS.search(str(link)):
            name = f" {link.filename}" if isinstance(link, OSError) and link.filename else " a file"
            where = ", ".join(f"{folder} ({setting})" for folder, setting in places.items())
            return ResourceError(f"Cannot write{name}: {found[0]}. Free some space in {where}. Then run again.")
    return None


def _compilers_folders() -> dict[str, str]:
    """With the variable that moves each. Inductor sets its own once it has compiled."""
    named = {os.environ.get(name): name for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
    folders = {tempfile.tempdir or os.environ.get("TMPDIR") or "/tmp": "TMPDIR"} | named
    if "TRITON_CACHE_DIR" not in os.environ:
        folders[os.path.join(os.environ.get("TRITON_HOME") or os.path.expanduser("~"), ".triton")] = "TRITON_HOME"
    return {folder: setting for folder, setting in folders.items() if folder}


def _why_full(folder: str) -> str | None:
    """Free blocks do not show a quota, a limit on file size or a lack of inodes; making a file does."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            os.posix_fallocate(file.fileno(), 0, _LEAST_BYTES)
    except OSError as error:
        return error.strerror if error.errno in FULL else None
    return None


def _from_candidate(error: BaseException) -> bool:
    """A candidate writes no file, and may raise any words."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    return bool(files) and files[-1].startswith(REPLACEMENT)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Through `raise ... from None` too, which is how Dynamo and Inductor wrap what they meet."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
