"""A job: work that is sent to a worker process as data, and what it can tell the pool while it runs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, Protocol, Self, TypeVar, get_args, get_origin

from msgspec import Struct

from kopt.errors import Cause, KoptError

R = TypeVar("R")


class Job(Struct, Generic[R], frozen=True):
    """The base of all jobs. A subclass sits at the top level of a module, and its fields and R are msgspec types."""

    def execute(self) -> R:
        raise NotImplementedError(f"{type(self).__qualname__} does not define execute().")

    def input_files(self) -> tuple[str, ...]:
        """What must be copied to another machine for the job to run there."""
        return ()

    def moved(self, input_files: Sequence[str]) -> Self:
        """The same job for a worker that finds its input files at these paths, and sees only one GPU."""
        return self


class JobFailed(KoptError):
    """A job crashed its worker, ran out of time, or raised something other than a KoptError.

    `stage` is the last one that the job named, or "". `log` holds the worker's whole output. Its path stays out of the
    message, which may be quoted in a bundle or a prompt.
    """

    exit_code = 5

    def __init__(self, message: str, cause: Cause = Cause.OTHER, stage: str = "", log: Path | None = None) -> None:
        super().__init__(message)
        self.cause = cause
        self.stage = stage
        self.log = log


def result_type(job: Job[Any] | type[Job[Any]]) -> Any:
    """Bar, for a job whose class derives from Job[Bar]."""
    cls = job if isinstance(job, type) else type(job)
    for ancestor in cls.__mro__:
        for base in vars(ancestor).get("__orig_bases__", ()):
            if issubclass(get_origin(base) or object, Job) and not isinstance(result := get_args(base)[0], TypeVar):
                return result
    raise TypeError(f"{cls.__qualname__} does not name its result. Derive it from Job[SomeType].")


class Reporter(Protocol):
    """A worker's line to its pool."""

    def stage(self, name: str) -> None: ...

    def waiting(self, change: int) -> None: ...

    def retire(self) -> None: ...


_reporter: Reporter | None = None


def report_to(reporter: Reporter | None) -> None:
    global _reporter
    _reporter = reporter


def stage(name: str) -> None:
    """Say what the job is doing, such as "compiling", for the message if it fails. A no-op outside a worker."""
    if _reporter:
        _reporter.stage(name)


def retire() -> None:
    """Have this worker replaced once the job has answered. A no-op outside a worker."""
    if _reporter:
        _reporter.retire()


@contextmanager
def waiting() -> Iterator[None]:
    """Time spent in this block does not count against the job's limit."""
    if _reporter:
        _reporter.waiting(+1)
    try:
        yield
    finally:
        if _reporter:
            _reporter.waiting(-1)
