import asyncio
import math
import random
import struct

import pytest
from worker_jobs import Payload, Pid, python

from kopt.errors import ResourceError
from kopt.pipeline.session.journal import Journal


@pytest.fixture
def journal(tmp_path):
    with Journal(tmp_path / "work") as journal:
        yield journal


def replay(journal, kind, type):
    with Journal(journal.folder) as again:
        return list(again.entries(kind, type))


def test_a_key_depends_on_content_and_not_on_order_of_insertion():
    class Twin(Pid, frozen=True): ...

    assert Journal.key({"a": 1, "b": {2: 0, 1: 0}}, {"x", "y"}) == Journal.key({"b": {1: 0, 2: 0}, "a": 1}, {"y", "x"})
    different = [("ab",), ("a", "b"), (1,), (1.0,), (True,), (None,), (math.inf,), (math.nan,), (Pid(),), (Twin(),)]
    assert len({Journal.key(*parts) for parts in different}) == len(different)


def test_values_survive_reopening_with_their_floats_exact(journal):
    rng = random.Random(0)
    numbers = (math.inf, -math.inf, math.nan, -0.0, 5e-324, *struct.unpack("500d", rng.randbytes(4000)))
    journal.put("key", "job", Payload(b"\n\xff", numbers))
    journal.put("other", "reply", "two\nlines \u2028")
    (payload,) = replay(journal, "job", Payload)
    assert payload.data == b"\n\xff" and list(map(repr, payload.numbers)) == list(map(repr, numbers))
    assert replay(journal, "reply", str) == ["two\nlines \u2028"]
    assert journal.get("absent", int) is None


def test_the_folder_is_ignored_by_git_and_an_existing_list_is_kept(journal):
    ignore = journal.folder / ".gitignore"
    assert ignore.read_text() == "*\n"
    ignore.write_text("mine\n")
    Journal(journal.folder).close()
    assert ignore.read_text() == "mine\n"


def test_no_cut_or_changed_byte_gives_a_wrong_value_or_spoils_the_next_append(journal):
    journal.put("a", "n", 11)
    start = journal.path.stat().st_size
    journal.put("b", "n", 22)
    whole = journal.path.read_bytes()
    for place in range(start, len(whole) - 1):
        for damaged in (whole[:place], whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]):
            journal.path.write_bytes(damaged)
            with Journal(journal.folder) as resumed:
                assert resumed.get("b", int) is None
                resumed.put("c", "n", 33)
            assert replay(journal, "n", int) == [11, 33]


def test_an_entry_of_an_old_type_is_missing_until_put_again(journal):
    journal.put("key", "job", "old")
    assert journal.get("key", int) is None and replay(journal, "job", int) == []
    journal.put("key", "job", 1)
    assert journal.get("key", int) == 1 and replay(journal, "job", int) == [1]


def test_sharers_see_new_answers_but_keep_those_they_used(journal):
    with Journal(journal.folder) as other:
        other.put("key", "n", 1)
        assert journal.get("key", int) == 1
        other.put("key", "n", 2)
        assert (journal.get("key", int), other.get("key", int)) == (1, 2)
        assert list(journal.entries("n", int)) == [1]


def test_processes_appending_at_once_lose_nothing(journal):
    script = f"""
import os
from kopt.pipeline.session.journal import Journal
with Journal({str(journal.folder)!r}) as journal:
    for i in range(200):
        journal.put(f"{{os.getpid()}}-{{i}}", "text", "x" * 10_000)
"""
    for process in [python(script) for _ in range(3)]:
        process.communicate()
    assert len(list(journal.entries("text", str))) == 600


@pytest.mark.parametrize("value", [7, None])
def test_askers_share_one_computation(journal, value):
    calls = []

    async def compute():
        calls.append(1)
        await asyncio.sleep(0)
        return value

    async def main():
        return await asyncio.gather(*(journal.once("key", "n", int | None, compute) for _ in range(3)))

    assert asyncio.run(main()) == asyncio.run(main()) == [value] * 3
    assert len(calls) == 1


def test_an_error_is_shared_but_not_recorded(journal):
    async def fail():
        await asyncio.sleep(0)
        raise ValueError

    async def main():
        errors = await asyncio.gather(*(journal.once("key", "n", int, fail) for _ in range(2)), return_exceptions=True)
        assert isinstance(errors[0], ValueError) and errors[0] is errors[1]
        assert await journal.once("key", "n", int, lambda: asyncio.sleep(0, 5)) == 5

    asyncio.run(main())


@pytest.mark.parametrize("cancelled", [0, 1])
def test_cancelling_one_asker_leaves_the_others_their_answer(journal, cancelled):
    async def main():
        askers = [asyncio.create_task(journal.once("key", "n", int, lambda: asyncio.sleep(0.01, 5))) for _ in range(3)]
        await asyncio.sleep(0)
        askers.pop(cancelled).cancel()
        return await asyncio.gather(*askers)

    assert asyncio.run(main()) == [5, 5]


def test_a_write_that_runs_out_of_room_is_a_resource_error_and_the_journal_stays_usable(journal):
    script = f"""
import resource
from kopt.errors import ResourceError
from kopt.pipeline.session.journal import Journal
with Journal({str(journal.folder)!r}) as journal:
    journal.put("a", "text", "before")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    try:
        journal.put("b", "text", "x" * 1000)
    except ResourceError as error:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        print(error)
    journal.put("c", "text", "after")
"""
    assert "Free some space" in python(script).communicate()[0]
    assert replay(journal, "text", str) == ["before", "after"]


def test_a_folder_that_cannot_be_made_is_a_resource_error(journal):
    with pytest.raises(ResourceError, match="--work-dir"):
        Journal(journal.path / "inside")
