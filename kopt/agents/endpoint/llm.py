"""The agents' one way to an LLM: the journal first, then the budgets, then an endpoint or batch files."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NoReturn, Self

from msgspec import Struct

from kopt.agents.endpoint.batch import Batch, custom_id, taken_reply
from kopt.agents.endpoint.budget import Budget
from kopt.agents.endpoint.chat import ContextOverflow, Message, Question, Reply, Slot, Stopped, Tool, Unanswered
from kopt.agents.endpoint.client import Client, Endpoint, RetryPolicy, api_keys
from kopt.agents.endpoint.dialect import Dialect
from kopt.agents.endpoint.replies import Completion, Failure, clean, to_reply
from kopt.agents.protocols import Journal
from kopt.bundle.schema import LlmUse
from kopt.errors import ResourceError
from kopt.options import Options
from kopt.progress import Progress

CHECK_RETRIES = RetryPolicy(seconds=30.0, delays=(0.5, 1.0), heed_server=False)

_REMEDIES = {
    0: "Check --llm-url, and that the server is running and has loaded its model.",
    200: "Check that --llm-url is the API's base URL, which usually ends in /v1, and check --llm-model.",
    401: "Set KOPT_API_KEY to a key that this endpoint accepts.",
    402: "Add credit to the account.",
    403: "Set KOPT_API_KEY to a key that may use this model.",
    404: "Check --llm-model, and that --llm-url is the API's base URL, which usually ends in /v1.",
}


class Answer(Struct, frozen=True):
    """A journal record of kind "llm": a reply, or why this question alone got none."""

    reply: Reply | None = None
    refusal: str = ""
    overflow: bool = False


class Llm:
    """An async context manager. `stopped` says why new questions are refused, in words that may go into a bundle."""

    def __init__(self, options: Options, journal: Journal, scope: str, progress: Progress) -> None:
        self.stopped: str | None = None
        self.model, self.journal, self.scope = str(options.llm_model), journal, scope
        self._progress = progress
        self._budget = Budget(options.max_tokens, options.max_time)
        self._endpoint = Endpoint(options.llm_url) if options.llm_url else None
        self._secrets = self._endpoint.secrets if self._endpoint else api_keys()
        folder = options.llm_batch
        self._batch = Batch(folder, self.model, journal, self._secrets, progress) if folder else None
        self._client: Client | None = None
        self._turns = asyncio.Semaphore(options.concurrency)
        self._died = self._warned_of_cuts = False
        self._refusals: set[str] = set()

    async def __aenter__(self) -> Self:
        if self._batch:
            self._batch.take_results()
        elif self._endpoint:
            self._client = Client(self._endpoint, self.model, RetryPolicy(), Dialect())
        return self

    async def __aexit__(self, *exception: object) -> None:
        if self._client:
            await self._client.close()

    @property
    def usage(self) -> LlmUse:
        # A local server may know its model by a path, which no bundle holds.
        return self._budget.usage(Path(self.model).name if self.model.startswith("/") else self.model)

    def flush(self) -> int:
        """Writes the questions that raised BatchPending to the batch's folder, and returns their number."""
        return self._batch.flush() if self._batch else 0

    async def ask(
        self, slot: Slot, messages: Sequence[Message], tools: Sequence[Tool] = (), schema: Tool | None = None
    ) -> Reply:
        """With `schema`, asks for that tool's arguments as JSON, offers no tools, and returns the JSON as a call."""
        question = Question(clean(list(messages), depth=64), () if schema else tuple(tools), schema)
        key = self.journal.key("llm", self.scope, self.model, slot, question)
        answer = await self.journal.once(key, "llm", Answer, lambda: self._answer(key, slot, question))
        if answer.reply:
            self._budget.count(key, answer.reply)
            return answer.reply
        if answer.overflow:
            raise ContextOverflow(answer.refusal)
        if answer.refusal not in self._refusals:
            self._refusals.add(answer.refusal)
            self._progress.warn(f"The endpoint refused a question, and the search goes on without it: {answer.refusal}")
        raise Unanswered(answer.refusal)

    async def _answer(self, key: str, slot: Slot, question: Question) -> Answer:
        name = custom_id(slot, key)
        outcome: Completion | Failure | None = taken_reply(self.journal, name)
        if outcome is None and self._batch:
            outcome = self._batch.refusal(name, question)
        if outcome is None:
            if reason := self.journal.get(self._budget_key(key), str):
                self.stopped = self.stopped or reason
                raise Stopped(reason)
            self._admit(key)
            if self._batch:
                raise self._batch.defer(name, question)
            outcome = await self._request(key, question)
        if isinstance(outcome, Failure):
            return Answer(refusal=str(outcome), overflow=outcome.kind == "overflow")
        self._notice_cuts(outcome, question)
        return Answer(to_reply(outcome, question, self._secrets))

    async def _request(self, key: str, question: Question) -> Completion | Failure:
        if self._client is None or self._endpoint is None:
            self._die("the journal has no reply and no endpoint was given", "A question has no reply in the journal.")
        try:
            async with asyncio.timeout(self._budget.seconds_left()), self._turns:
                self._admit(key)  # The wait for a turn may have been long.
                outcome = await self._client.complete(question)
        except TimeoutError:
            self._refuse(key, self._budget.out_of_time())
        if isinstance(outcome, Failure) and outcome.kind in ("final", "retry"):
            # The server's own words may hold URLs and paths, so they go only into the warning.
            status = f" (HTTP {outcome.status})" if outcome.status else ""
            self._die(f"the endpoint stopped answering{status}", _explain(self._endpoint, outcome))
        return outcome

    def _admit(self, key: str) -> None:
        if self._died:
            raise Stopped(self.stopped)
        if reason := self.stopped or self._budget.spent():
            self._refuse(key, reason)

    def _refuse(self, key: str, reason: str) -> NoReturn:
        """Journalled, as a replay is faster and meets its replies in another order, so would stop elsewhere."""
        self.stopped = self.stopped or reason
        if not self._died:
            self.journal.put(self._budget_key(key), "llm-budget", self.stopped)
        raise Stopped(self.stopped)

    def _budget_key(self, key: str) -> str:
        return self.journal.key("llm-budget", key, self._budget.max_tokens, self._budget.max_seconds)

    def _die(self, reason: str, warning: str) -> NoReturn:
        if not self._died:
            self._died, self.stopped = True, reason
            self._progress.warn(f"{warning} The agents stop here; with a working endpoint, the same command goes on.")
        raise Stopped(self.stopped)

    def _notice_cuts(self, completion: Completion, question: Question) -> None:
        """Ollama drops what does not fit and reports only the rest. A cached prefix can look the same, so only warn."""
        characters = sum(len(message.get("content") or "") for message in question.messages)
        tokens = completion.prompt_tokens
        if tokens and characters > max(8000, 7 * tokens) and not self._warned_of_cuts:
            self._warned_of_cuts = True
            self._progress.warn(
                f"The endpoint counted {tokens:,} tokens in a prompt of {characters:,} characters, so it may be "
                "dropping messages. Give the model a context of 32,768 tokens (for Ollama, OLLAMA_CONTEXT_LENGTH)."
            )


def check_endpoint(url: str, model: str) -> None:
    """Sends one tiny request, and raises UsageError or ResourceError if the endpoint cannot serve the model."""
    endpoint = Endpoint(url)
    # In a thread, because a notebook's caller already has an event loop running.
    threads = ThreadPoolExecutor(1)
    outcome = threads.submit(asyncio.run, _probe(endpoint, model))
    threads.shutdown(wait=False)
    if isinstance(failure := outcome.result(), Failure) and failure.status != 429:
        raise ResourceError(_explain(endpoint, failure))


async def _probe(endpoint: Endpoint, model: str) -> Completion | Failure:
    client = Client(endpoint, model, CHECK_RETRIES, Dialect(limit=16))
    try:
        async with asyncio.timeout(CHECK_RETRIES.seconds):
            return await client.complete(Question([{"role": "user", "content": "Say OK."}]))
    except TimeoutError:
        return Failure("retry", 0, f"no answer in {CHECK_RETRIES.seconds:g} s")
    finally:
        await client.close()


def _explain(endpoint: Endpoint, failure: Failure) -> str:
    if 300 <= failure.status < 400:
        remedy = "A redirect is not followed, as the key would go with it. Give the final address as --llm-url."
    elif failure.status == 429:
        remedy = "Lower --concurrency, or raise the account's quota."
    else:
        remedy = _REMEDIES.get(failure.status, "Check --llm-url and --llm-model, and the server's log.")
    return f"The LLM endpoint {endpoint.shown} failed: {str(failure).rstrip('.')}. {remedy}"
