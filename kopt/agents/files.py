"""Writing the agents' own files: the memory, and a batch's requests."""

import os
import tempfile
from pathlib import Path


def why_unwritable(folder: Path) -> str | None:
    """Leaves nothing behind. Permission bits do not show a read-only mount or a quota; making a file does."""
    try:
        nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        return error.strerror or str(error)
    return None


def replace_file(target: Path, data: bytes, temporary: Path) -> None:
    """Writes `temporary` and renames it, so that a reader never sees a part."""
    try:
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
