"""An exception as a gate's evidence, which is also feedback for whoever wrote the candidate."""

import re
import traceback
from typing import Literal

from kopt.bundle.schema import GateResult
from kopt.errors import KoptError, diagnose
from kopt.workers.disk import REPLACEMENT, disk_fault

_FOLDERS = re.compile(r"(?<![\w.)\]])(?:/[\w.+@-]+){2,}/")
_LIMIT = 1500


def failed_by(error: BaseException, gate: Literal["static", "region", "model", "speed"]) -> GateResult:
    """A gate that throws has failed."""
    detail = explain_error(error)
    return GateResult(gate, "failed", detail, cause=diagnose(detail))


def explain_error(error: BaseException) -> str:
    """Names the line of the replacement where it can. Folders are left out: the text may go into a bundle.

    Raises ResourceError if the machine is at fault, since that is no evidence and must not reach the journal.
    """
    if fault := disk_fault(error):
        raise fault
    chain = [error]
    while (cause := chain[-1].__cause__) is not None and len(chain) < 4:
        chain.append(cause)
    frames = [frame for link in chain for frame in traceback.extract_tb(link.__traceback__)]
    own = [frame for frame in frames if frame.filename.startswith(REPLACEMENT)]
    place = f"Line {own[-1].lineno}, in {own[-1].name}: " if own else ""
    texts = [str(link) if isinstance(link, KoptError) else f"{type(link).__name__}: {link}" for link in chain]
    distinct = [text.strip() for i, text in enumerate(texts) if not any(str(chain[i]) in seen for seen in texts[:i])]
    return place + shorten("\n".join(distinct))


def shorten(text: str) -> str:
    text = _FOLDERS.sub("", text)
    return text if len(text) <= _LIMIT else f"{text[: _LIMIT // 2]}\n...\n{text[-_LIMIT // 2 :]}"
