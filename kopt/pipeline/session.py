"""One run's access to a model and to workers. Every answer passes through the journal, if there is one."""

import asyncio
import functools
import hashlib
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from msgspec import structs

from kopt.bundle.allowlist import check_source
from kopt.bundle.schema import Bundle, GateResult, Setting
from kopt.capture.schema import Settings, Trace
from kopt.errors import RETRY_AT_ONCE, TRANSIENT, BatchPending, Cause, ReplacementError, diagnose
from kopt.gates.errors import shorten
from kopt.gates.trial import Trial
from kopt.graph.regions import Site
from kopt.options import Options
from kopt.pipeline.device import jobs
from kopt.pipeline.device.placement import Spread
from kopt.pipeline.device.schema import ModelRef, RegionInputs
from kopt.pipeline.exports import Exports, Run
from kopt.pipeline.journal import Journal, journal_key
from kopt.pipeline.survey import Region, Survey
from kopt.profile.schema import Counters, Profile
from kopt.progress import Progress
from kopt.spec import SpecRef, split_spec
from kopt.version import VERSION
from kopt.workers.job import Job, JobFailed
from kopt.workers.pool import Pool

T = TypeVar("T")
Frozen = tuple[dict[str, Setting], dict[str, int]]


class Session:
    trace: Trace

    def __init__(
        self,
        options: Options,
        subject: ModelRef,
        on_model: Callable[[Job[Any]], Awaitable[Any]],
        pool: Pool,
        journal: Journal | None,
        tensors: Path,
        progress: Progress,
        spread: Spread | None = None,
    ) -> None:
        self.options, self.progress, self.journal = options, progress, journal
        self.reused = 0
        self.detached = False  # the build's GPU is on another machine
        self.steps_for_gpu = 0
        self._asked: set[str] = set()
        self._refusals: set[str] = set()
        self._counted: set[str | None] = set()  # why counters are missing; None where they are not
        self._second_tries: dict[str, asyncio.Task[None]] = {}
        self._subject, self._on_model, self._pool = subject, on_model, pool
        self._spread = spread
        self._regions = spread or pool  # where region jobs run
        self._exports = Exports(tensors, self._export)
        self._background: list[asyncio.Task[Any]] = []

    async def start(self) -> None:
        """Traces afresh wherever the device is, since that is how a changed model, checkpoint or machine is noticed."""
        spec = self._subject.spec
        key = _spec_key(spec, self._subject.settings) if self.options.llm_batch and isinstance(spec, SpecRef) else None
        earlier = self.journal.get(key, Trace) if self.journal and key else None
        if earlier and earlier.target.environment.device == "cuda" and not await self._on_model(jobs.FindGpu()):
            self.progress.say(f"No GPU here: going on from the journal of {earlier.target.environment.name}")
            self.trace, self.detached = earlier, True
            return
        if self._spread:
            await self._spread.find(self._on_model)
        self.progress.say("Tracing the model")
        self.trace = await self._on_model(jobs.TraceModel(self._subject))
        if self.journal and key and self.trace != earlier:
            self.journal.put(key, "trace", self.trace)
        for warning in self.trace.warnings:
            self.progress.warn(warning)
        if self._spread:
            await self._spread.choose(self.trace.target)

    @functools.cached_property
    def scope(self) -> str:
        """What every answer depends on besides its question."""
        return journal_key(VERSION, self.trace.digest, self.trace.target.environment, self._subject.settings)

    @property
    def rules_must_win(self) -> bool:
        """Whether a rule's candidate that is slower than Inductor is of no use. The agents can start from one."""
        return self.options.speed_gate and not self.options.llm_model

    @property
    def without_ncu(self) -> str | None:
        """The same words in whatever order the profiles were taken."""
        if not (reasons := self._counted - {None}):
            return None
        scope = " for some candidates" if None in self._counted else ""
        return f"The agents had timing and the roofline, and no hardware counters{scope}: {min(map(str, reasons))}"

    def report_refusal(self, words: str) -> None:
        if words and words not in self._refusals:
            self._refusals.add(words)
            self.progress.warn(f"The endpoint refused a question, and the search goes on without it: {words}")

    async def close(self) -> None:
        tasks = [*self._background, *self._exports.tasks.values(), *self._second_tries.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def end_trials(self) -> None:
        """Workers hold references on the device. Only a range still needs them, to gate its other sizes."""
        if not any(call.bounds for call in self.trace.calls):
            self._pool.rest()

    async def require_workers(self) -> None:
        """A GPU that admits no worker should stop a build before the model is compiled, and not at its first trial."""
        if self.trace.exclusive and not (self._spread or self.detached):
            await self._pool.run(jobs.OpenGpu(self.trace.target.index))

    async def try_ahead(self, tries: Sequence[tuple[Region, str]]) -> None:
        """Starts trials whose results will be found in the journal, and returns once they need the model no more."""
        self._background += [asyncio.create_task(self.trial(*one, must_win=self.rules_must_win)) for one in tries]
        await asyncio.sleep(0)
        await asyncio.gather(*self._exports.tasks.values(), return_exceptions=True)  # the trials report those

    async def profile(self) -> Profile:
        self.progress.say(f"Compiling with Inductor and timing its launches on {self.trace.target.environment.name}")

        async def run() -> Profile:
            self._require_device()
            profile = await self._on_model(jobs.ProfileModel(self._subject))
            if self._exports.tasks:
                self._background.append(asyncio.create_task(self._compile_baseline()))
            return profile

        return await self._once("profile", (), Profile, run)

    async def survey(self) -> Survey:
        survey = Survey(self.trace, await self.profile(), self.options)
        for fault in sorted(survey.faults):
            self.progress.warn(fault)
        return survey

    async def trial(
        self, region: Region, source: str, frozen: Frozen | None = None, *, final: bool = False, must_win: bool = False
    ) -> Trial:
        """A `final` answer stands even if it was a mishap: an agent has heard it, and its replies are paid for."""

        async def run() -> Trial:
            try:
                check_source(source)
                if self.detached:  # compile errors need no GPU
                    lint = jobs.LintCandidate(region.graph, self.trace.target.environment, source)
                    if fault := await self._pool.run(lint):
                        return Trial((GateResult("static", "failed", shorten(fault), cause=diagnose(fault)),))
                job = jobs.TryCandidate(await self._inputs(region), source, frozen, must_win)
                return await self._regions.run(job, affinity=region.fingerprint)
            except ReplacementError as error:
                return Trial((GateResult("static", "failed", shorten(str(error))),))
            except JobFailed as failed:
                gate: Any = "region" if failed.stage == "region" else "static"
                return Trial((GateResult(gate, "failed", shorten(str(failed)), cause=failed.cause),))

        question = (region.fingerprint, source, frozen, self.options.job_timeout)
        # A candidate that had to win, and did, has had the whole trial.
        free, pressed = (self._earlier("trial", (*question, flag), Trial) for flag in (False, True))
        won = free is None and pressed is not None and pressed.timing is not None
        return await self._once("trial", (*question, must_win or won), Trial, run, final)

    async def counters(self, region: Region, source: str | None, frozen: Frozen | None) -> Counters:
        """The profile of a candidate that has passed, or of Inductor's code if `source` is None."""

        async def run() -> Counters:
            try:
                job = jobs.CountRegion(await self._inputs(region), source, frozen, self.options.ncu)
                return await self._regions.run(job, affinity=region.fingerprint)
            except JobFailed as failed:
                return Counters("compiler", (), shorten(str(failed)))

        found = await self._once("counters", (region.fingerprint, source, frozen, self.options.ncu), Counters, run)
        said = self.without_ncu
        self._counted.add(None if found.source == "ncu" else shorten(found.note))
        if not said and self.without_ncu:
            self.progress.say(self.without_ncu)
        return found

    async def gate_model(self, call: int, staged: Bundle, sample: int = 0) -> GateResult:
        return await self._model_gate("model", jobs.GateModel(self._subject, call, staged, sample), sample)

    async def gate_speed(self, call: int, staged: Bundle, against: Bundle | None = None, sample: int = 0) -> GateResult:
        return await self._model_gate("speed", jobs.GateSpeed(self._subject, call, staged, against, sample), sample)

    async def trace_open(self, call: int, source: str, frozen: Frozen, sites: Sequence[Site]) -> GateResult:
        return await self._model_gate(
            "static", jobs.GateOpenSizes(self._subject, call, source, frozen, tuple(sites)), None
        )

    async def unjournalled(self, job_for: Callable[[ModelRef], Job[T]]) -> T:
        """Runs a job where the model is, and keeps no record of its answer."""
        self._require_device()
        return await self._on_model(job_for(self._subject))

    async def _model_gate(
        self, gate: Any, job: jobs.GateModel | jobs.GateSpeed | jobs.GateOpenSizes, sample: int | None
    ) -> GateResult:
        async def run() -> GateResult:
            self._require_device()
            try:
                return await self._on_model(job)
            except JobFailed as failed:
                return GateResult(gate, "failed", shorten(str(failed)), cause=failed.cause)

        result = await self._once(gate, structs.astuple(job)[1:], GateResult, run)
        samples = self.trace.calls[job.call].samples
        return structs.replace(
            result, call=job.call, sizes=samples[sample].sizes if samples and sample is not None else {}
        )

    def _earlier(self, kind: str, question: tuple[Any, ...], result: type[T]) -> T | None:
        return self.journal.get(journal_key(self.scope, kind, question), result) if self.journal else None

    async def _once(
        self,
        kind: str,
        question: tuple[Any, ...],
        result: type[T],
        run: Callable[[], Awaitable[T]],
        final: bool = False,
    ) -> T:
        async def answer() -> T:
            outcome = await run()
            return await run() if _cause(outcome) in RETRY_AT_ONCE else outcome

        async def supersede(journal: Journal) -> None:
            # Another mishap would come in other words, and change the prompts that quote the first.
            if _cause(outcome := await run()) not in TRANSIENT:
                journal.put(key, kind, outcome)

        if self.journal is None:
            return await answer()
        key = journal_key(self.scope, kind, question)
        if key not in self._asked and (earlier := self.journal.get(key, result)) is not None:
            if _cause(earlier) in TRANSIENT and not (final or self.detached):
                self._second_tries[key] = asyncio.create_task(supersede(self.journal))
            else:
                self.reused += 1
        self._asked.add(key)
        if key in self._second_tries:
            await asyncio.shield(self._second_tries[key])
        return await self.journal.once(key, kind, result, answer)

    def _require_device(self) -> None:
        if self.detached:
            self.steps_for_gpu += 1
            raise BatchPending("The next step needs the GPU. Copy the work folder back, and run the command there.")

    async def _inputs(self, region: Region) -> RegionInputs:
        self._require_device()
        files = await self._exports.files(region)
        return RegionInputs(self.trace.target, self._subject.settings, region.graph, files)

    async def _export(self, run: Run, files: dict[int, str]) -> None:
        self._regions.warm(len(self._exports.tasks))
        call, graph, sample = run
        await self._on_model(jobs.ExportTensors(self._subject, call, graph, files, sample))

    async def _compile_baseline(self) -> None:
        """While the model's process would be idle. If this fails, so will the gate that needs it."""
        await self._on_model(jobs.CompileBaseline(self._subject, 0))


def _cause(outcome: object) -> Cause | None:
    gate = outcome.failure if isinstance(outcome, Trial) else outcome
    return gate.cause if isinstance(gate, GateResult) else None


def _spec_key(spec: SpecRef, settings: Settings) -> str:
    """The same on another machine, where the SPEC's file may lie elsewhere."""
    where, name = split_spec(spec.text)
    origin = hashlib.sha256(Path(where).read_bytes()).hexdigest() if where.endswith(".py") else where
    return journal_key(VERSION, origin, name, spec.args, spec.device == "cpu", settings)
