"""One run's access to a model and to workers. Every answer passes through the journal, if there is one."""

import asyncio
import functools
import itertools
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from pathlib import Path
from typing import Any, Literal, TypeVar

from msgspec import structs

from kopt.bundle.compat import replays
from kopt.bundle.schema import Bundle, GateResult
from kopt.capture.schema import Settings, Trace
from kopt.errors import RETRY_AT_ONCE, TRANSIENT, BatchPending, Cause
from kopt.gates.errors import shorten
from kopt.gates.trial import Trial
from kopt.options import Options
from kopt.pipeline.device import jobs
from kopt.pipeline.device.placement import Spread
from kopt.pipeline.device.schema import MOST_AHEAD, ModelRef, RegionInputs
from kopt.pipeline.region import Region
from kopt.pipeline.session.journal import Journal
from kopt.pipeline.session.tensors import Run, SavedTensors
from kopt.profile.schema import Profile
from kopt.progress import Progress
from kopt.spec import SpecRef, spec_origin
from kopt.version import VERSION
from kopt.workers.job import Job, JobFailed
from kopt.workers.pool import Pool

T = TypeVar("T")


class Session:
    """A build with batch files may go on `offline`, from its journal, on a machine that lacks its GPU."""

    trace: Trace

    def __init__(
        self,
        options: Options,
        model: ModelRef,
        on_model: Callable[[Job[Any]], Awaitable[Any]],
        pool: Pool,
        journal: Journal | None,
        tensors: Path,
        progress: Progress,
        spread: Spread | None = None,
    ) -> None:
        self.options, self.model, self.pool, self.journal, self.progress = options, model, pool, journal, progress
        self.reused = 0  # answers from an earlier run
        self.offline = False
        self.waits_for_gpu = False
        self._on_model, self._spread = on_model, spread
        self._region_workers = spread or pool
        self._tensors = SavedTensors(tensors, self._export)
        self._exports = self._gates_run = 0
        self._asked: set[str] = set()
        self._retries: dict[str, asyncio.Task[None]] = {}
        self._background: list[asyncio.Task[Any]] = []

    async def start(self) -> None:
        """Traces afresh wherever the device is, since that is how a changed model, checkpoint or machine is noticed."""
        spec = self.model.spec
        key = _spec_key(spec, self.model.settings) if self.options.llm_batch and isinstance(spec, SpecRef) else None
        earlier = self.journal.get(key, Trace) if self.journal and key else None
        if earlier and earlier.target.environment.device == "cuda" and not await self._on_model(jobs.FindGpu()):
            self.progress.say(f"No GPU here: going on from the journal of {earlier.target.environment.name}")
            self.trace, self.offline = earlier, True
            return
        if self._spread:
            await self._spread.find(self._on_model)
        self.progress.say("Tracing the model")
        self.trace = await self._on_model(jobs.TraceModel(self.model))
        if self.journal and key and self.trace != earlier:
            self.journal.put(key, "trace", self.trace)
        for warning in self.trace.warnings:
            self.progress.warn(warning)
        if self._spread:
            await self._spread.choose(self.trace.target)

    async def close(self) -> None:
        tasks = [*self._background, *self._tensors.tasks.values(), *self._retries.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    @functools.cached_property
    def scope(self) -> str:
        """What every answer depends on besides its question."""
        return Journal.key(VERSION, self.trace.digest, self.trace.target.environment, self.model.settings)

    def replays(self, call: int) -> bool:
        steps = self.trace.workload and any(one.graph.writes for one in self.trace.calls[call].graphs)
        return replays(self.options.compile, self.trace.target.environment, steps)

    async def require_workers(self) -> None:
        """A GPU that admits no worker should stop a build before the model is compiled, and not at its first trial."""
        if self.trace.exclusive and not (self._spread or self.offline):
            await self.pool.run(jobs.OpenGpu(self.trace.target.index))

    def rest_workers(self) -> None:
        """Workers hold references on the device. Only the agents still need them, or a range for its other sizes."""
        if not (self.options.llm_model or any(call.bounds for call in self.trace.calls)):
            self.pool.rest()

    async def start_early(self, trials: Iterable[Coroutine[Any, Any, T]]) -> list[asyncio.Task[T]]:
        """Starts trials, and returns once they need the model no more."""
        self._background += (tasks := list(map(asyncio.create_task, trials)))
        await asyncio.sleep(0)
        await self._tensors.saved()
        return tasks

    def compile_ahead(self, calls: Iterable[int], staged: Bundle | None = None) -> None:
        """Keeps the model's process busy during trials, until a gate needs it. If this fails, so will that gate."""

        async def compile_each() -> None:
            for call in itertools.takewhile(lambda _: self._gates_run == started, list(calls)[:MOST_AHEAD]):
                await self._tensors.saved()  # or workers would wait for a whole compilation
                await self.on_model(jobs.CompileAhead(self.model, call, staged))

        started, exports = self._gates_run, len(self._tensors.tasks)
        if exports > self._exports:  # or else all trials came from the journal, as the gates are likely to
            self._exports = exports
            self._background.append(asyncio.create_task(compile_each()))

    async def profile(self) -> Profile:
        self.progress.say(f"Compiling with Inductor and timing its launches on {self.trace.target.environment.name}")
        return await self.once("profile", (), Profile, lambda: self.on_model(jobs.ProfileModel(self.model)))

    async def gate(
        self, gate: Literal["static", "model", "speed"], job: jobs.GateOpenSizes | jobs.GateModel | jobs.GateSpeed
    ) -> GateResult:
        """Runs a gate where the model is. A job that loses its worker has failed the gate."""

        async def run() -> GateResult:
            self._gates_run += 1
            try:
                return await self.on_model(job)
            except JobFailed as failed:
                return GateResult(gate, "failed", shorten(str(failed)), cause=failed.cause)

        result = await self.once(gate, structs.astuple(job)[1:], GateResult, run)
        samples = self.trace.calls[job.call].samples
        sizes = samples[job.sample].sizes if samples and not isinstance(job, jobs.GateOpenSizes) else {}
        return structs.replace(result, call=job.call, sizes=sizes)

    async def on_model(self, job: Job[T]) -> T:
        """Runs a job in the process that holds the model."""
        self._require_device()
        return await self._on_model(job)

    async def on_region(self, region: Region, job_for: Callable[[RegionInputs], Job[T]]) -> T:
        """Runs a job in a worker, once the region's real inputs are saved."""
        self._require_device()
        inputs = RegionInputs(self.trace.target, self.model.settings, region.graph, await self._tensors.files(region))
        return await self._region_workers.run(job_for(inputs), affinity=region.fingerprint)

    def earlier(self, kind: str, question: tuple[Any, ...], result: type[T]) -> T | None:
        return self.journal.get(Journal.key(self.scope, kind, question), result) if self.journal else None

    async def once(
        self,
        kind: str,
        question: tuple[Any, ...],
        result: type[T],
        run: Callable[[], Awaitable[T]],
        final: bool = False,
    ) -> T:
        """The journal's answer to a question, or else what `run` returns.

        A failure that may be the machine's is retried: at once if the machine ran short, and in each later run unless
        the answer is `final`.
        """

        async def answer() -> T:
            outcome = await run()
            return await run() if _cause(outcome) in RETRY_AT_ONCE else outcome

        async def retry(journal: Journal) -> None:
            # A second such failure would come in other words, and change the prompts that quote the first.
            if _cause(outcome := await run()) not in TRANSIENT:
                journal.put(key, kind, outcome)

        if self.journal is None:
            return await answer()
        key = Journal.key(self.scope, kind, question)
        if key not in self._asked and (earlier := self.journal.get(key, result)) is not None:
            if _cause(earlier) in TRANSIENT and not (final or self.offline):
                self._retries[key] = asyncio.create_task(retry(self.journal))
            else:
                self.reused += 1
        self._asked.add(key)
        if key in self._retries:
            await asyncio.shield(self._retries[key])
        return await self.journal.once(key, kind, result, answer)

    def _require_device(self) -> None:
        if self.offline:
            self.waits_for_gpu = True
            raise BatchPending("The next step needs the GPU. Copy the work folder back, and run the command there.")

    async def _export(self, run: Run, files: dict[int, str]) -> None:
        self._region_workers.warm(len(self._tensors.tasks))
        call, graph, sample = run
        await self._on_model(jobs.ExportTensors(self.model, call, graph, files, sample))


def _cause(outcome: object) -> Cause | None:
    gate = outcome.failure if isinstance(outcome, Trial) else outcome
    return gate.cause if isinstance(gate, GateResult) else None


def _spec_key(spec: SpecRef, settings: Settings) -> str:
    return Journal.key(VERSION, *spec_origin(spec.text), spec.args, spec.device == "cpu", settings)
