"""Running parts of a build side by side."""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import TypeVar

from kopt.errors import BatchPending

T = TypeVar("T")


async def gather_parts(parts: Iterable[Awaitable[T]]) -> list[T]:
    """Like `gather`. A part that waits for a batch lets the others go on; any other error stops all."""

    async def run(part: Awaitable[T]) -> T | BatchPending:
        try:
            return await part
        except BatchPending as pending:
            return pending

    tasks = [asyncio.create_task(run(part)) for part in parts]
    try:
        results = await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for result in results:
        if isinstance(result, BatchPending):
            raise result
    return results  # type: ignore[return-value]
