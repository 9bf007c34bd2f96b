import asyncio
from pathlib import Path

from kopt.graph.regions import Site
from kopt.pipeline.region import ModelSite, Region
from kopt.pipeline.session.tensors import SavedTensors
from kopt.workers.job import JobFailed


def region(*inputs, graph=0):
    return Region(f"{graph}{inputs}", None, [ModelSite.of(0, graph, Site(nodes=(), inputs=inputs, outputs=()))])


def save(*rounds, broken=None):
    """What each round's regions get, and the nodes of each job."""
    jobs = []

    async def export(run, files):
        jobs.append(sorted(files))
        await asyncio.sleep(0)
        if broken in files:
            raise JobFailed("It has no storage.")

    async def main():
        saved = SavedTensors(Path("tensors"), export)
        return [await asyncio.gather(*map(saved.files, regions), return_exceptions=True) for regions in rounds]

    return asyncio.run(main()), jobs


def test_regions_share_a_run_and_no_tensor_is_saved_twice():
    ((first, second, other), (third, _)), jobs = save(
        [region(1, 2), region(2, 3), region(2, graph=1)], [region(3, 1), region(3, 4)]
    )
    assert jobs == [[1, 2, 3], [2], [4]]
    assert third == (second[1], first[0]) and first[1] == second[0] != other[0]


def test_a_tensor_that_cannot_be_saved_fails_only_its_own_regions():
    (found,), _ = save([region(1), region(1, 2), region(3)], broken=2)
    assert [isinstance(files, JobFailed) for files in found] == [False, True, False]


def test_one_can_wait_for_all_that_is_being_saved_whatever_fails():
    finished = []

    async def export(run, files):
        await asyncio.sleep(0.01)
        finished.extend(files)
        raise JobFailed("It has no storage.")

    async def main():
        await (tensors := SavedTensors(Path("tensors"), export)).saved()
        asked = tensors.files(region(1))
        await tensors.saved()
        assert 1 in finished
        await asyncio.gather(asked, return_exceptions=True)

    asyncio.run(main())
