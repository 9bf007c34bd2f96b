"""Questions and answers exchanged as files in OpenAI's batch format, for a machine that reaches no endpoint."""

import codecs
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from kopt.agents.endpoint.chat import Question, Slot
from kopt.agents.endpoint.dialect import Dialect
from kopt.agents.endpoint.replies import Completion, Failure, parse_json, read_response
from kopt.agents.files import replace_file
from kopt.agents.protocols import Journal
from kopt.errors import BatchPending, ResourceError
from kopt.options import Options
from kopt.progress import Progress

REQUESTS, RESULTS, ERRORS = "requests.jsonl", "results.jsonl", "errors.jsonl"
# Ends the id of a request sent without `tools` or `response_format`, so that the refusal of one sent with them, which
# may still be in the results, is not taken for its answer.
PLAIN = "-p"


def custom_id(slot: Slot, key: str) -> str:
    role, region = (re.sub("[^A-Za-z0-9_]", "_", text) for text in (slot.role[:14], slot.region[:8]))
    return f"{role}-{region}-i{slot.iteration}-c{slot.chain}-p{slot.plan}"[:45] + f"-{key[:16]}"


def taken_reply(journal: Journal, name: str) -> Completion | None:
    """A reply that some earlier reading of a results file put into the journal."""
    return journal.get(_key(journal, name), Completion) or journal.get(_key(journal, name + PLAIN), Completion)


def _key(journal: Journal, name: str, what: str = "reply") -> str:
    return journal.key("llm-batch", what, name)


class Batch:
    def __init__(self, options: Options, journal: Journal, secrets: Sequence[str], progress: Progress) -> None:
        self._folder, self._model = Path(str(options.llm_batch)), str(options.llm_model)
        self._journal, self._secrets, self._progress = journal, secrets, progress
        self._full = replace(Dialect.streaming(options.llm_options), limit=None, stream=False)
        self._dialect_key = _key(journal, self._model, "dialect")
        self._pending: dict[str, dict[str, Any]] = {}
        self._final: dict[str, Failure] = {}

    def take_results(self) -> None:
        """Journals every answer in the files, asked for yet or not, so that they may then be overwritten."""
        again: dict[str, Failure] = {}
        lines = [(file, *numbered) for file in (RESULTS, ERRORS) for numbered in enumerate(self._lines(file), 1)]
        for file, number, line in lines:
            if not line.strip():
                continue
            try:
                name, outcome = self._read(line)
            except (ValueError, RecursionError) as error:
                cause = error.msg if isinstance(error, json.JSONDecodeError) else error
                self._progress.warn(f"Line {number} of {self._folder / file} is malformed and was skipped: {cause}.")
                continue
            if isinstance(outcome, Completion) or outcome.kind in ("overflow", "refused"):
                key = _key(self._journal, name, "reply" if isinstance(outcome, Completion) else "refusal")
                if self._journal.get(key, type(outcome)) is None:
                    self._journal.put(key, "llm-batch", outcome)
            else:
                (self._final if outcome.kind == "final" else again)[name] = outcome
        if failed := [name for name in again if not taken_reply(self._journal, name)]:
            self._progress.warn(
                f"{len(failed)} of the batch's requests failed and will be asked again. The first: {again[failed[0]]}"
            )

    def refusal(self, name: str, question: Question) -> Failure | None:
        """Why this question gets no answer, unless a plainer request may still get one."""
        if failure := self._refused(name + PLAIN):
            return failure
        failure = self._refused(name)
        return None if failure is None or self._full.adapted(failure, question) else failure

    def defer(self, name: str, question: Question) -> Exception:
        """Remembers the question for `flush`, and returns what to raise."""
        full, known = self._full, self._journal.get(self._dialect_key, Dialect)
        dialect = replace(full, tools=known.tools, response_format=known.response_format) if known else full
        failure = self._refused(name) or self._final.get(name)
        if failure and (adapted := dialect.adapted(failure, question)):
            self._journal.put(self._dialect_key, "llm-batch", replace(dialect := adapted, options={}))
        body = dialect.body(self._model, question)
        name += "" if body == full.body(self._model, question) else PLAIN
        self._pending[name] = {"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body}
        if name in self._final:
            return ResourceError(
                f"The batch's provider turned down {name} with {self._final[name]}. Check the key and --llm-model, "
                f"submit {self._folder / REQUESTS} again, and replace or delete {RESULTS} and {ERRORS}."
            )
        return BatchPending(f"Waiting for the replies to {self._folder / REQUESTS} in {self._folder / RESULTS}.")

    def flush(self) -> int:
        target = self._folder / REQUESTS
        lines = "".join(json.dumps(self._pending[name]) + "\n" for name in sorted(self._pending))
        if lines and "\n".join(self._lines(REQUESTS)) == lines:
            self._progress.warn(
                f"Nothing in {self._folder} answered any of the {len(self._pending)} requests, so they are the same as "
                f"before. Put the provider's output file there as {RESULTS}, and its error file as {ERRORS}."
            )
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            replace_file(target, lines.encode(), self._folder / f".{REQUESTS}.{os.getpid()}")
        except OSError as error:
            raise ResourceError(
                f"Could not write {target}: {error.strerror}. Give --llm-batch a writable folder."
            ) from None
        return len(self._pending)

    def _refused(self, name: str) -> Failure | None:
        return self._journal.get(_key(self._journal, name, "refusal"), Failure)

    def _lines(self, file: str) -> list[str]:
        try:
            data = (self._folder / file).read_bytes()
        except FileNotFoundError:
            return []
        except OSError as error:
            raise ResourceError(
                f"Could not read {self._folder / file}: {error.strerror}. Give --llm-batch a readable folder."
            ) from None
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # As PowerShell redirects.
        # Not splitlines, which also splits at characters that JSON allows inside a string.
        return data.decode("utf-16" if wide else "utf-8-sig", errors="replace").split("\n")

    def _read(self, line: str) -> tuple[str, Completion | Failure]:
        result = parse_json(line)
        name = result.get("custom_id") if isinstance(result, dict) else None
        if not isinstance(name, str) or not re.fullmatch("[ -~]+", name):
            raise ValueError("expected an object with a custom_id")
        response, error = result.get("response") or {}, result.get("error")
        status = response.get("status_code") or 200 if isinstance(response, dict) else None
        if not isinstance(status, int) or not 100 <= status < 600 or not (response or error):
            raise ValueError("expected an error, or a response with a status_code and a body")
        return name, read_response(status, response.get("body") or {"error": error}, self._secrets)
