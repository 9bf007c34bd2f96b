"""Every failure that kopt reports. A message says what was found, what was expected and what to do next."""

from typing import ClassVar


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
