"""The work folder, and the place in it where one run keeps captured tensors."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from kopt.errors import UsageError

DEFAULT = ".kopt"
JOURNAL = "journal"
_PREFIX = "captured-tensors-"


@contextlib.contextmanager
def work_folder(path: str | None) -> Iterator[tuple[Path, Path]]:
    """The folder (a temporary one if None), and a folder for tensors that is gone afterwards."""
    with contextlib.ExitStack() as stack:
        folder = Path(path or stack.enter_context(tempfile.TemporaryDirectory(prefix="kopt-"))).absolute()
        try:
            if not folder.exists():
                folder.mkdir(parents=True, exist_ok=True)
                (folder / ".gitignore").write_text("*\n")
            # Under the folder's own lock, so that no other run sees ours before it is claimed.
            with _locked(folder, fcntl.LOCK_EX):
                _remove_abandoned(folder)
                tensors = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=folder))
                stack.enter_context(_locked(tensors, fcntl.LOCK_EX))
        except OSError as error:
            raise UsageError(
                f"Cannot use {folder} as the work folder: {error.strerror}. Choose another with --work-dir."
            ) from None
        stack.callback(shutil.rmtree, tensors, ignore_errors=True)
        yield folder, tensors


def why_unwritable(folder: Path) -> str | None:
    """Leaves nothing behind. Permission bits do not show a read-only mount or a quota; making a file does."""
    try:
        nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        return error.strerror or str(error)
    return None


def _remove_abandoned(folder: Path) -> None:
    """A killed run leaves its tensors behind, and no longer holds their lock."""
    for stale in folder.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), _locked(stale, fcntl.LOCK_EX | fcntl.LOCK_NB):
            shutil.rmtree(stale)


@contextlib.contextmanager
def _locked(folder: Path, mode: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
