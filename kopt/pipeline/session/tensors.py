"""The real inputs of regions, saved to files for the workers."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from kopt.errors import TRANSIENT
from kopt.pipeline.region import Region
from kopt.workers.job import JobFailed

Run = tuple[int, int, int]  # a call, one of its graphs, and a sample


class SavedTensors:
    """Each tensor is saved once. Those wanted together share a run of their graph, and one wait for the GPU."""

    def __init__(self, folder: Path, export: Callable[[Run, dict[int, str]], Awaitable[None]]) -> None:
        self.tasks: dict[str, asyncio.Task[tuple[str, ...]]] = {}
        self._folder, self._export = folder, export
        self._wanted: dict[Run, set[int]] = {}
        self._saved: set[str] = set()
        self._turn = asyncio.Lock()

    def files(self, region: Region) -> Awaitable[tuple[str, ...]]:
        if region.fingerprint not in self.tasks:
            self.tasks[region.fingerprint] = asyncio.create_task(self._files(region))
        return asyncio.shield(self.tasks[region.fingerprint])

    async def saved(self) -> None:
        """Waits for all that have been asked for. Those who asked get any error."""
        if self.tasks:
            await asyncio.wait(self.tasks.values())

    async def _files(self, region: Region) -> tuple[str, ...]:
        first = region.sites[0]
        run, nodes = (first.call, first.graph, first.sample), first.inputs
        self._wanted.setdefault(run, set()).update(nodes)
        await asyncio.sleep(0)
        try:
            async with self._turn:
                await self._save_with_others(run, nodes)
        except JobFailed as failed:
            if failed.cause in TRANSIENT:  # or every later candidate for the region would fail with it
                del self.tasks[region.fingerprint]
            raise
        return tuple(self._path(run, node) for node in nodes)

    async def _save_with_others(self, run: Run, nodes: Sequence[int]) -> None:
        if not (own := self._missing(run, nodes)):
            return
        every = own | self._missing(run, sorted(self._wanted.pop(run, ())))
        try:
            await self._save(run, every)
        except JobFailed:
            if every == own:
                raise
            await self._save(run, own)  # another region's tensor may have been at fault

    async def _save(self, run: Run, files: dict[int, str]) -> None:
        await self._export(run, files)
        self._saved.update(files.values())

    def _missing(self, run: Run, nodes: Sequence[int]) -> dict[int, str]:
        return {node: path for node in nodes if (path := self._path(run, node)) not in self._saved}

    def _path(self, run: Run, node: int) -> str:
        return str(self._folder / "-".join(map(str, (*run, node))))
