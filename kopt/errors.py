"""Every failure that kopt reports. A message says what was found, what was expected and what to do next."""

import enum
import re
from typing import ClassVar


class Cause(enum.StrEnum):
    """Why a gate or a job failed, where kopt acts on the reason."""

    IMPRECISE = "imprecise"  # the error is too large, though the same in every run
    NEAR_MISS = "near_miss"  # imprecise only among rows of like size, as a right kernel can be after an activation
    RACE = "race"  # right in one run and wrong in the next
    OUT_OF_MEMORY = "out_of_memory"
    OS_LIMIT = "os_limit"  # no more files or threads
    KILLED = "killed"  # by a signal from outside, such as a scheduler's
    TIMEOUT = "timeout"
    CRASH = "crash"
    OTHER = "other"

    @classmethod
    def _missing_(cls, value: object) -> "Cause":
        """A bundle of a later release may name a cause that this one lacks."""
        return cls.OTHER


# These may be the machine's fault and not the candidate's. All but a timeout are worth a retry at once.
RETRY_AT_ONCE = frozenset({Cause.OUT_OF_MEMORY, Cause.OS_LIMIT, Cause.KILLED})
TRANSIENT = RETRY_AT_ONCE | {Cause.TIMEOUT}

_SYMPTOMS = {
    Cause.OUT_OF_MEMORY: r"MemoryError|out of memory|[Cc]an(no|')t allocate memory|_ALLOC_FAILED|bad_alloc",
    Cause.OS_LIMIT: r"Too many open files|can't start new thread",
    Cause.KILLED: r"with <Signals.SIG(KILL|TERM|HUP|INT|XCPU)|KeyboardInterrupt|signal terminated program",
}


def diagnose(output: str) -> Cause | None:
    """The machine's fault that another program reports. torch, CUDA and the compilers give only words for these."""
    return next((cause for cause, symptom in _SYMPTOMS.items() if re.search(symptom, output)), None)


class KoptError(Exception):
    """The base of all kopt's errors."""

    exit_code: ClassVar[int] = 2


class UsageError(KoptError):
    """An option, an argument or a path is not usable."""


class SpecError(KoptError):
    """The model could not be made, or does not run on its own inputs."""


class BundleError(KoptError):
    """A bundle is missing, damaged, altered, over a limit or of a newer format."""


class IncompatibleBundle(KoptError):
    """A sound bundle has no evidence for this machine, model or call."""

    exit_code = 1


class ReplacementError(KoptError):
    """A replacement's source breaks the contract or the allow-list."""

    exit_code = 1


class BatchPending(KoptError):
    """A build with `llm_batch` is waiting for replies, or for a machine with its GPU."""

    exit_code = 3


class SpeedupNotReached(KoptError):
    """The build's gain is below `require_speedup`."""

    exit_code = 4


class ResourceError(KoptError):
    """The GPU, a worker, the endpoint or the disk failed."""

    exit_code = 5


class InternalError(KoptError):
    """kopt itself failed, on a model that runs without it."""

    exit_code = 6


class FallbackWarning(UserWarning):
    """A loaded bundle is not serving some calls."""
