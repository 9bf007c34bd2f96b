"""Opening a session: its work folder, journal and workers, and the thread that they run on."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from kopt.capture.schema import Range, Settings
from kopt.options import Options, check_known
from kopt.pipeline.device.placement import Spread, region_pool, spread_for
from kopt.pipeline.device.schema import ModelRef
from kopt.pipeline.session.journal import Journal
from kopt.pipeline.session.session import Session
from kopt.pipeline.session.workdir import DEFAULT, JOURNAL, work_folder
from kopt.progress import Progress
from kopt.rules import RULES
from kopt.spec import Spec, SpecRef, split_spec
from kopt.workers.caller import Caller, drive
from kopt.workers.pool import Pool

T = TypeVar("T")

# Compiling a whole model takes far longer than trying one candidate.
_MODEL_TIMEOUT_FACTOR = 10


def run_session(
    spec: Spec | SpecRef,
    options: Options,
    work: Callable[[Session], Awaitable[T]],
    journalled: bool = False,
    ranges: tuple[Range, ...] | None = (),
    graphs: tuple[str, ...] = (),
) -> T:
    """Runs `work` to its end. A live model is worked on in this thread, and a SPEC in a worker of its own."""
    check_known(options.rules or (), RULES, "rule")
    settings = Settings(options.compile, options.seed, options.tolerance, ranges, graphs, options.frozen)
    progress = Progress(options.quiet)
    with contextlib.ExitStack() as stack:
        if isinstance(spec, SpecRef):
            split_spec(spec.text)
            model = ModelRef(spec, settings)
        else:
            from kopt.pipeline.device.models import holding

            model = stack.enter_context(holding(spec, settings))
        folder, tensors = stack.enter_context(work_folder(options.work_dir or (DEFAULT if journalled else None)))
        journal = stack.enter_context(Journal(folder / JOURNAL)) if journalled else None

        async def main(caller: Caller) -> T:
            async with _workers(options, folder / "logs", progress, journalled) as (model_pool, pool, spread):
                on_model = model_pool.run if isinstance(spec, SpecRef) else lambda job: caller.call(job.execute)
                session = Session(options, model, on_model, pool, journal, tensors, progress, spread)
                if journalled and not spread and isinstance(spec, SpecRef) and spec.device == "cuda":
                    pool.warm(1)  # its imports take as long as the model's, and nearly every build has a candidate
                try:
                    await session.start()
                    return await work(session)
                finally:
                    await session.close()

        return drive(main)


@contextlib.asynccontextmanager
async def _workers(
    options: Options, logs: Path, progress: Progress, building: bool
) -> AsyncIterator[tuple[Pool, Pool, Spread | None]]:
    """Only a build is spread. The other commands speak of this device, whatever the configuration says."""
    spread = spread_for(options, logs, progress) if building else None
    async with (
        Pool(1, options.job_timeout * _MODEL_TIMEOUT_FACTOR, logs, keep_credentials=True) as model_pool,
        region_pool(options, logs) as pool,
        spread or contextlib.nullcontext(),
    ):
        yield model_pool, pool, spread
