import asyncio
import random

import pytest

from kopt.workers.slots import Slots


def order_of(size, affinities):
    async def job(slots, affinity):
        async with slots.hold(affinity):
            started.append(affinity or "-")
            await asyncio.sleep(0)

    async def main():
        slots = Slots(size)
        await asyncio.gather(*(job(slots, None if x == "-" else x) for x in affinities))

    started = []
    asyncio.run(main())
    return "".join(started)


@pytest.mark.parametrize(
    ("size", "asked", "started"),
    [(1, "abcabc", "aabbcc"), (2, "aabbbccc", "aabcbcbc"), (1, "-a-b", "-a-b"), (3, "aaa", "aaa")],
)
def test_a_slot_stays_with_its_affinity_and_then_goes_to_one_that_has_none(size, asked, started):
    assert order_of(size, asked) == started


@pytest.mark.parametrize("seed", range(30))
def test_cancelled_jobs_neither_lose_a_slot_nor_add_one(seed):
    chance, running, most = random.Random(seed), set(), []

    async def job(slots, affinity):
        async with slots.hold(affinity):
            running.add(asyncio.current_task())
            most.append(len(running))
            try:
                await asyncio.sleep(0)
            finally:
                running.remove(asyncio.current_task())

    async def main():
        slots = Slots(3)
        tasks = [asyncio.create_task(job(slots, chance.choice(["a", "b", None]))) for _ in range(30)]
        for _ in range(10):
            await asyncio.sleep(0)
            for task in chance.sample(tasks, 3):
                task.cancel()
        assert not (await asyncio.wait(tasks, timeout=10))[1]
        assert all(task.cancelled() or not task.exception() for task in tasks) and max(most) <= 3
        most.clear()
        await asyncio.wait_for(asyncio.gather(*(job(slots, "a") for _ in range(5))), 10)
        assert max(most) == 3

    asyncio.run(main())
