"""One run's access to a model and to workers. Every answer passes through the journal, if there is one."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from msgspec import structs

from kopt.bundle.schema import Bundle, GateResult, Setting
from kopt.gates.errors import shorten
from kopt.options import Options
from kopt.progress import Progress
from kopt.search.journal import Journal, journal_key
from kopt.search.survey import Region
from kopt.search.workdir import DEFAULT, work_folder
from kopt.spec import Spec, SpecRef, split_spec
from kopt.version import VERSION
from kopt.workers import jobs
from kopt.workers.caller import Caller, drive
from kopt.workers.job import Job, JobFailed
from kopt.workers.pool import Pool

T = TypeVar("T")

# Compiling a whole model takes far longer than trying one candidate.
_MODEL_TIMEOUT_FACTOR = 10
_MAX_DEFAULT_WORKERS = 8


class Session:
    trace: jobs.Trace

    def __init__(
        self,
        options: Options,
        subject: jobs.Subject,
        on_model: Callable[[Job[Any]], Awaitable[Any]],
        pool: Pool,
        journal: Journal | None,
        tensors: Path,
        progress: Progress,
    ) -> None:
        self.options, self.progress, self.journal = options, progress, journal
        self.reused = 0
        self._asked: set[str] = set()
        self._subject, self._on_model, self._pool, self._tensors = subject, on_model, pool, tensors
        self._exports: dict[str, asyncio.Task[tuple[str, ...]]] = {}
        self._background: list[asyncio.Task[Any]] = []

    async def start(self) -> None:
        """Never journalled: this is how a changed model, checkpoint or machine is noticed."""
        self.progress.say("Tracing the model")
        self.trace = await self._on_model(jobs.TraceModel(self._subject))
        for warning in self.trace.warnings:
            self.progress.warn(warning)

    async def close(self) -> None:
        tasks = [*self._background, *self._exports.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def try_ahead(self, tries: Sequence[tuple[Region, str]]) -> None:
        """Starts trials whose results will be found in the journal, and returns once they need the model no more."""
        self._background += [asyncio.create_task(self.trial(region, source)) for region, source in tries]
        await asyncio.sleep(0)
        await asyncio.gather(*self._exports.values())

    async def profile(self) -> jobs.Profile:
        self.progress.say(f"Compiling with Inductor and timing its launches on {self.trace.target.environment.name}")

        async def run() -> jobs.Profile:
            profile = await self._on_model(jobs.ProfileModel(self._subject))
            if self._exports:
                self._background.append(asyncio.create_task(self._compile_baseline()))
            return profile

        return await self._once("profile", (), jobs.Profile, run)

    async def trial(
        self, region: Region, source: str, frozen: tuple[dict[str, Setting], dict[str, int]] | None = None
    ) -> jobs.Trial:
        async def run() -> jobs.Trial:
            job = jobs.TryCandidate(await self._inputs(region), source, frozen)
            try:
                return await self._pool.run(job, affinity=region.fingerprint)
            except JobFailed as failed:
                gate: Any = "region" if failed.stage == "region" else "static"
                return jobs.Trial((GateResult(gate, "failed", shorten(str(failed))),))

        question = (region.fingerprint, source, frozen, self.options.job_timeout)
        return await self._once("trial", question, jobs.Trial, run)

    async def gate_model(self, call: int, staged: Bundle) -> GateResult:
        return await self._model_gate("model", jobs.GateModel(self._subject, call, staged))

    async def gate_speed(self, call: int, staged: Bundle, against: Bundle | None = None) -> GateResult:
        return await self._model_gate("speed", jobs.GateSpeed(self._subject, call, staged, against))

    async def _model_gate(self, gate: Any, job: jobs.GateModel | jobs.GateSpeed) -> GateResult:
        async def run() -> GateResult:
            try:
                return await self._on_model(job)
            except JobFailed as failed:
                return GateResult(gate, "failed", shorten(str(failed)))

        result = await self._once(gate, structs.astuple(job)[1:], GateResult, run)
        return structs.replace(result, call=job.call)

    async def _once(self, kind: str, question: tuple[Any, ...], result: type[T], run: Callable[[], Awaitable[T]]) -> T:
        if self.journal is None:
            return await run()
        key = journal_key(
            VERSION, kind, self.trace.digest, self.trace.target.environment, self._subject.settings, question
        )
        self.reused += key not in self._asked and self.journal.get(key, result) is not None
        self._asked.add(key)
        return await self.journal.once(key, kind, result, run)

    async def _inputs(self, region: Region) -> jobs.RegionInputs:
        if region.fingerprint not in self._exports:
            self._exports[region.fingerprint] = asyncio.create_task(self._export(region))
        files = await asyncio.shield(self._exports[region.fingerprint])
        return jobs.RegionInputs(self.trace.target, self._subject.settings, region.graph, files)

    async def _export(self, region: Region) -> tuple[str, ...]:
        self._pool.warm(len(self._exports))
        first = region.occurrences[0]
        files = {node: str(self._tensors / f"{region.fingerprint}-{node}") for node in first.site.inputs}
        await self._on_model(jobs.ExportTensors(self._subject, first.call, first.graph, files))
        return tuple(files.values())

    async def _compile_baseline(self) -> None:
        """While the model's process would be idle. If this fails, so will the gate that needs it."""
        await self._on_model(jobs.CompileBaseline(self._subject, 0))


def run_session(
    spec: Spec | SpecRef, options: Options, work: Callable[[Session], Awaitable[T]], journalled: bool = False
) -> T:
    """Runs `work` to its end. A live model is worked on in this thread, and a SPEC in a worker of its own."""
    settings = jobs.Settings(options.compile, options.seed, options.tolerance)
    progress = Progress(options.quiet)
    with contextlib.ExitStack() as stack:
        if isinstance(spec, SpecRef):
            split_spec(spec.text)
            subject = jobs.Subject(spec, settings)
        else:
            from kopt.workers.host import hosting

            subject = stack.enter_context(hosting(spec, settings))
        folder, tensors = stack.enter_context(work_folder(options.work_dir or (DEFAULT if journalled else None)))
        journal = stack.enter_context(Journal(folder / "journal")) if journalled else None

        async def main(caller: Caller) -> T:
            async with _pools(options, folder / "logs") as (model_pool, pool):
                on_model = model_pool.run if isinstance(spec, SpecRef) else lambda job: caller.call(job.execute)
                session = Session(options, subject, on_model, pool, journal, tensors, progress)
                try:
                    await session.start()
                    return await work(session)
                finally:
                    await session.close()

        return drive(main)


@contextlib.asynccontextmanager
async def _pools(options: Options, logs: Path) -> AsyncIterator[tuple[Pool, Pool]]:
    size = options.workers or min(_MAX_DEFAULT_WORKERS, max(1, _cores() // 2))
    # A region has few kernels, and Inductor's own pool of compilers takes longer to start than they do to compile.
    env = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
    async with (
        Pool(1, options.job_timeout * _MODEL_TIMEOUT_FACTOR, logs, keep_credentials=True) as model_pool,
        Pool(size, options.job_timeout, logs, env, ("kopt.workers.trial", "torch._inductor.compile_fx")) as pool,
    ):
        yield model_pool, pool


def _cores() -> int:
    return len(os.sched_getaffinity(0))
