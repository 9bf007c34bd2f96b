"""The work folder, and the place in it where one run keeps captured tensors."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from kopt.errors import ResourceError, UsageError
from kopt.pipeline.session.journal import FILE, Journal
from kopt.workers.disk import FULL

DEFAULT = ".kopt"
JOURNAL = "journal"
_PREFIX = "captured-tensors-"
_TEMPORARY = "kopt-temporary-work-"


@contextlib.contextmanager
def work_folder(path: str | None) -> Iterator[tuple[Path, Path]]:
    """The folder (a temporary one if None), and a folder for tensors that is gone afterwards."""
    with contextlib.ExitStack() as stack:
        try:
            if not path:
                path = str(stack.enter_context(_claimed(Path(tempfile.gettempdir()), _TEMPORARY)))
            folder = Path(path).absolute()
            ignore = folder / ".gitignore"
            if not folder.exists() or (ignore.exists() and not ignore.stat().st_size):  # A crash may leave it empty.
                folder.mkdir(parents=True, exist_ok=True)
                ignore.write_text("*\n")
            tensors = stack.enter_context(_claimed(folder, _PREFIX))
        except OSError as error:
            full = error.errno in FULL
            remedy = "Free some space, or choose" if full else "Choose"
            raise (ResourceError if full else UsageError)(
                f"Cannot use {path or 'TMPDIR'} as the work folder: {error.strerror}. {remedy} another with --work-dir."
            ) from None
        yield folder, tensors


def existing_journal(work_dir: str) -> contextlib.AbstractContextManager[Journal | None]:
    """Makes nothing where there is none."""
    folder = Path(work_dir, JOURNAL)
    return Journal(folder) if (folder / FILE).is_file() else contextlib.nullcontext()


@contextlib.contextmanager
def _claimed(parent: Path, prefix: str) -> Iterator[Path]:
    """A new folder that is removed afterwards. A killed run leaves its own unlocked, and the next removes that."""
    for stale in parent.glob(f"{prefix}*"):
        with contextlib.suppress(OSError), _locked(stale, fcntl.LOCK_EX | fcntl.LOCK_NB):
            if stale.stat().st_uid == os.geteuid():
                shutil.rmtree(stale)
    with contextlib.ExitStack() as stack:
        while True:  # Until it is locked, another run may take it for a killed one's.
            folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
            with contextlib.suppress(FileNotFoundError):
                stack.enter_context(_locked(folder, fcntl.LOCK_EX))
            if folder.exists():
                break
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


@contextlib.contextmanager
def _locked(folder: Path, mode: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
