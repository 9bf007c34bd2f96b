"""The agents' one way to an LLM: the journal first, then the budgets, then an endpoint or batch files."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn, Self

from msgspec import Struct

from kopt.agents.endpoint.batch import Batch, custom_id, taken_reply
from kopt.agents.endpoint.budget import Budget
from kopt.agents.endpoint.chat import ContextOverflow, Message, Question, Reply, Slot, Stopped, Tool, Unanswered
from kopt.agents.endpoint.check import explain
from kopt.agents.endpoint.client import Client, Endpoint, RetryPolicy, api_keys
from kopt.agents.endpoint.dialect import Dialect
from kopt.agents.endpoint.replies import Completion, Failure, clean, to_reply
from kopt.agents.protocols import Journal
from kopt.bundle.schema import LlmUse
from kopt.options import Options, credentials
from kopt.progress import Progress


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
        self._options, self._progress = options, progress
        self._budget = Budget(options.max_tokens, options.max_time)
        in_fields = credentials(options.llm_options)
        self._endpoint = Endpoint(options.llm_url, in_fields) if options.llm_url else None
        self._secrets = self._endpoint.secrets if self._endpoint else [*api_keys(), *in_fields]
        self._batch = Batch(options, journal, self._secrets, progress) if options.llm_batch else None
        self._client: Client | None = None
        self._turns = asyncio.Semaphore(options.concurrency)
        self._died = self._warned_of_cuts = False
        self._refusals: set[str] = set()

    async def __aenter__(self) -> Self:
        if self._batch:
            self._batch.take_results()
        elif self._endpoint:
            retries, dialect = RetryPolicy(self._options.llm_timeout), Dialect.streaming(self._options.llm_options)
            self._client = Client(self._endpoint, self.model, retries, dialect)
        return self

    async def __aexit__(self, *exception: object) -> None:
        if self._client:
            await self._client.close()

    @property
    def usage(self) -> LlmUse:
        # A local server may know its model by a path, which no bundle holds.
        return self._budget.usage(Path(self.model).name if self.model.startswith("/") else self.model)

    def tokens(self, region: str | None = None) -> int:
        """Those used so far for one region, or in all."""
        return self._budget.tokens(region)

    def flush(self) -> int:
        """Writes the questions that raised BatchPending to the batch's folder, and returns their number."""
        return self._batch.flush() if self._batch else 0

    async def ask(
        self, slot: Slot, messages: Sequence[Message], tools: Sequence[Tool] = (), schema: Tool | None = None
    ) -> Reply:
        """With `schema`, asks for that tool's arguments as JSON, offers no tools, and returns the JSON as a call."""
        question = Question(clean(list(messages), depth=64), () if schema else tuple(tools), schema)
        key = self.journal.key("llm", self.scope, self.model, self._options.llm_options, slot, question)
        answer = await self.journal.once(key, "llm", Answer, lambda: self._answer(key, slot, question))
        if answer.reply:
            self._budget.count(key, answer.reply, slot.region)
            return answer.reply
        if answer.overflow:
            raise ContextOverflow(answer.refusal)
        self._go_on_without("refused", answer.refusal)

    def _go_on_without(self, verb: str, why: str) -> NoReturn:
        if why not in self._refusals:
            self._refusals.add(why)
            self._progress.warn(f"The endpoint {verb} a question, and the search goes on without it: {why}")
        raise Unanswered(why)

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
        if isinstance(outcome, Completion) or outcome.kind in ("overflow", "refused"):
            return outcome
        if dead := self._client.dead:
            # The server's own words may hold URLs and paths, so they go only into the warning.
            status = f" (HTTP {dead.status})" if dead.status else ""
            self._die(f"the endpoint stopped answering{status}", explain(self._endpoint, dead))
        self._go_on_without("did not answer", str(outcome))  # Not journalled, so the next run asks again.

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
