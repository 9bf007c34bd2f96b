"""A full disk is the machine's fault, wherever it shows. A limit on file size stands in for one."""

import asyncio
import errno
import resource
import subprocess
from contextlib import contextmanager

import pytest
from worker_jobs import Pid, Script

from kopt.errors import ResourceError, SpecError
from kopt.gates.errors import explain_error
from kopt.pipeline.session.workdir import work_folder
from kopt.workers.caller import drive
from kopt.workers.job import JobFailed
from kopt.workers.pool import Pool

NO_ROOM = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)); "


@contextmanager
def no_room():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def caught(code, file="compiler.py"):
    with pytest.raises(Exception) as found:
        exec(compile(code, file, "exec"))
    return found.value


@pytest.mark.parametrize(
    "code",
    [
        f"raise OSError({errno.EDQUOT}, 'Disk quota exceeded', 'kernel.py')",
        "raise RuntimeError('g++ ' + '-I x ' * 999 + 'No space left on device' + ' note' * 999)",
        "try: open('/dev/full', 'wb', 0).write(b'x')\nexcept OSError: raise RuntimeError('it failed') from None",
    ],
)
def test_a_compiler_s_full_disk_is_no_evidence(code):
    with pytest.raises(ResourceError, match=r"(quota exceeded|on device)\. Free some space .*TMPDIR"):
        explain_error(caught(code))


def test_a_tool_that_fails_without_a_word_is_excused_only_while_a_disk_is_full():
    error = subprocess.CalledProcessError(1, "ptxas")
    with pytest.raises(ResourceError, match="File too large"), no_room():
        explain_error(error)
    assert "ptxas" in explain_error(error)


def test_a_candidate_cannot_stop_the_build_with_the_words():
    error = caught("raise ValueError('No space left on device')", "<replacement abc>")
    assert explain_error(error).startswith("Line 1")


@pytest.mark.parametrize(
    "code", ["print('a line for the log')", "raise ValueError('whose traceback cannot be logged')", "raise SpecError()"]
)
def test_a_worker_with_no_room_blames_the_disk_and_is_replaced(tmp_path, code):
    async def main():
        async with Pool(1, 30, tmp_path) as pool:
            first = await pool.run(Pid())
            with pytest.raises(ResourceError, match=f"{tmp_path}: File too large.*--work-dir"):
                await pool.run(Script(NO_ROOM + code))
            assert await pool.run(Pid()) != first

    asyncio.run(main())


def test_a_crash_is_the_job_s_only_if_there_is_room(tmp_path):
    async def main():
        async with Pool(1, 30, tmp_path) as pool:
            with pytest.raises(JobFailed):
                await pool.run(Script("os._exit(1)"))
            await pool.run(Pid())
            with pytest.raises(ResourceError, match="File too large"), no_room():
                await pool.run(Script("os._exit(1)"))

    asyncio.run(main())


def test_a_live_model_is_not_blamed_either():
    def compiles():
        raise SpecError("torch.compile fails on the model") from OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(ResourceError):
        drive(lambda caller: caller.call(compiles))


def test_a_work_folder_made_on_a_full_disk_is_mended(tmp_path):
    with pytest.raises(ResourceError, match="Free some space"), no_room(), work_folder(str(tmp_path / "work")):
        pass
    with work_folder(str(tmp_path / "work")) as (folder, _):
        assert (folder / ".gitignore").read_text() == "*\n"
