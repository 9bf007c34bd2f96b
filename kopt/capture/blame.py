"""Whose fault an exception is: the user's code's, torch.compile's, the machine's or kopt's own."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from kopt.errors import InternalError, KoptError, ResourceError, SpecError
from kopt.workers.device import is_usable
from kopt.workers.disk import disk_fault
from kopt.workers.exclusive import busy_gpu


@contextlib.contextmanager
def blame(failure: str) -> Iterator[None]:
    """Only around the user's code, or plain torch.compile on it. Nothing of kopt's belongs inside."""
    try:
        yield
    except KoptError:
        raise
    except Exception as error:
        fault = _machine_fault(error)
        raise fault or SpecError(f"{failure}: {user_error(error)}. Fix that first, then build again.") from error


@contextlib.contextmanager
def own_work(doing: str, device: torch.device, without_kopt: Callable[[], None]) -> Iterator[None]:
    """Around kopt's work on a model. A failure is kopt's, unless `without_kopt` then blames another.

    A traceback cannot tell: kopt's backend runs inside Dynamo, and the model runs on tensors that kopt has handled.
    """
    try:
        yield
    except KoptError:
        raise
    except Exception as error:
        if fault := _machine_fault(error):
            raise fault from error
        verdict = "This is a bug in kopt, so please report it."
        try:
            if is_usable(device):
                without_kopt()
            else:
                verdict = "That left the GPU unusable. If plain torch.compile runs the model, please report this bug."
        except KoptError:
            raise
        except Exception as again:  # noqa: BLE001 - outside `blame`, so from kopt's code around that run
            error.add_note(f"The run without kopt could not be made: {_words(again)}")
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{Path(place.filename).name}, line {place.lineno}"
        raise InternalError(f"kopt failed while {doing}: {_words(error)} (at {where}). {verdict}") from error


def user_error(error: BaseException) -> str:
    """The error, with the last line of the user's own code that it passed through."""
    libraries = tuple(str(Path(str(sys.modules[name].__file__)).parent) for name in ("torch", "kopt"))
    libraries += (str(contextlib.__file__),)
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith((*libraries, "<"))]
    place = f" (at {own[-1].filename}, line {own[-1].lineno})" if own and not isinstance(error, SyntaxError) else ""
    return _words(error) + place


def _words(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:600].rstrip('.')}"


def _machine_fault(error: Exception) -> ResourceError | None:
    if isinstance(error, torch.OutOfMemoryError):
        return ResourceError(f"The GPU ran out of memory: {user_error(error)}. Free it, or build smaller.")
    return busy_gpu(error) or disk_fault(error)
