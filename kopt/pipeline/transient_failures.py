"""Failures that may be the machine's and not the candidate's, told from their words, since those are journalled."""

import re

from kopt.bundle.schema import GateResult
from kopt.pipeline.device.jobs import Trial

_SUDDEN = re.compile(
    r"MemoryError|out of memory|[Cc]an(no|')t allocate memory|_ALLOC_FAILED|bad_alloc"
    r"|Too many open files|can't start new thread"
    # A scheduler signals every process of a job, and the kernel may pick a compiler when memory runs out.
    r"|with (signal |<Signals.)SIG(KILL|TERM|HUP|INT|XCPU)|KeyboardInterrupt|signal terminated program"
)
_SLOW = "ran past its limit"


def is_sudden(outcome: object) -> bool:
    """Whether the machine ran short or a process was killed, which is worth a second try at once."""
    return bool(_SUDDEN.search(_words(outcome)))


def is_mishap(outcome: object) -> bool:
    """Whether a later build, on a quieter machine or with a higher limit, might fare better."""
    return is_sudden(outcome) or _SLOW in _words(outcome)


def _words(outcome: object) -> str:
    if isinstance(outcome, Trial):
        outcome = outcome.failure
    if isinstance(outcome, GateResult):
        return outcome.detail if outcome.status == "failed" else ""
    return str(outcome) if isinstance(outcome, Exception) else ""
