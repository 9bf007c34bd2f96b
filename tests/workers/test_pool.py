import asyncio
import os
import signal
from pathlib import Path

import pytest
from worker_jobs import Echo, Payload, Pid, Script, Surroundings, Worded, WrongType, is_dead, python, until

from kopt.errors import ResourceError, SpecError
from kopt.workers.caller import drive
from kopt.workers.job import Job, JobFailed, result_type, retire, stage
from kopt.workers.lock import device_lock
from kopt.workers.pool import Pool


@pytest.fixture
def with_pool(tmp_path, monkeypatch):
    """A decorator that runs an async function on a new pool, off the main thread as in a build."""
    monkeypatch.setenv("KOPT_LOCK_DIR", str(tmp_path))

    def decorator(size=1, timeout=30, **options):
        async def main(body):
            async with Pool(size, timeout, tmp_path / "logs", **options) as pool:
                await body(pool)

        return lambda body: drive(lambda caller: main(body))

    return decorator


async def read_pids(path):
    await asyncio.to_thread(until, path.exists)
    return [int(pid) for pid in path.read_text().split()]


def test_the_result_type_comes_from_the_job_class():
    class Derived(Echo, frozen=True): ...

    class Unnamed(Job, frozen=True): ...

    assert result_type(Pid()) is int
    assert result_type(Derived) is Payload
    with pytest.raises(TypeError, match="Unnamed"):
        result_type(Unnamed())


def test_a_job_also_runs_outside_a_worker():
    assert (stage("anything"), retire(), Script("pass").execute()) == (None, None, os.getpid())


def test_large_results_come_back_whole_and_prints_go_to_the_log(with_pool, tmp_path, capfd):
    @with_pool()
    async def _(pool):
        payload = Payload(bytes(range(256)) * 20_000, (0.1, float("inf")))
        assert await pool.run(Echo(payload)) == payload

    (log,) = (tmp_path / "logs").iterdir()
    assert log.read_bytes() == b"to stdout\n\xff to stderr\n"
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("code", "cause", "words"),
    [
        ("print('last words'); ctypes.string_at(0)", "crash", "SIGSEGV: last words .* in string_at"),
        ("os._exit(3)", "crash", "exit status 3"),
        ("os.fork() or time.sleep(60); os._exit(0)", "crash", "exit status 0"),
        ("subprocess.Popen(['sleep', '60'], close_fds=False); os._exit(4)", "crash", "exit status 4"),
        ("sys.exit(2)", "other", "SystemExit: 2"),
        ("raise ValueError('one\\ntwo \\udc80' + 'x' * 9999)", "other", "ValueError: one two"),
        ("os.kill(os.getpid(), 15)", "killed", "signal SIGTERM"),
        ("bytearray(1 << 60)", "out_of_memory", "MemoryError"),
        ("while True: pass", "timeout", "limit of 0.5 s"),
        ("while True: stage('scripting')", "timeout", "limit of 0.5 s"),
    ],
)
def test_a_failed_job_is_explained_and_its_worker_replaced(with_pool, code, cause, words):
    @with_pool()
    async def _(pool):
        first = await pool.run(Script("print('an earlier job')"))
        with pytest.raises(JobFailed, match=words) as caught:
            await pool.run(Script(code), timeout=0.5 if cause == "timeout" else None)
        failure, message = caught.value, str(caught.value)
        assert (failure.cause, failure.stage, failure.exit_code) == (cause, "scripting", 5)
        assert "\n" not in message and "earlier" not in message and len(message) < 1500
        assert ("Traceback" in failure.log.read_text()) == (cause in ("other", "out_of_memory"))
        assert await pool.run(Pid()) != first
        until(lambda: is_dead(first))


def test_a_kopt_error_keeps_its_class_and_message_and_the_worker(with_pool):
    @with_pool()
    async def _(pool):
        first = await pool.run(Pid())
        with pytest.raises(Worded, match=r"^Found 1, expected 2\.$"):
            await pool.run(Script("raise Worded(1, 2)"))
        with pytest.raises(SpecError, match=r"^unimportable$"):
            await pool.run(Script("class Local(SpecError): pass\nraise Local('unimportable')"))
        assert await pool.run(Pid()) == first


def test_a_retired_worker_answers_and_is_replaced(with_pool):
    @with_pool()
    async def _(pool):
        first = await pool.run(Script("retire()"))
        second = await pool.run(Pid())
        with pytest.raises(SpecError):
            await pool.run(Script("retire(); raise SpecError('poisoned')"))
        assert len({first, second, await pool.run(Pid())}) == 3


def test_a_job_that_breaks_the_contract_is_named(with_pool):
    class Local(Job[int], frozen=True): ...

    @with_pool()
    async def _(pool):
        with pytest.raises(TypeError, match="top level"):
            await pool.run(Local())
        with pytest.raises(JobFailed, match="WrongType returned a result of the wrong type"):
            await pool.run(WrongType())


def test_a_worker_is_the_first_to_go_when_memory_runs_out(with_pool):
    @with_pool()
    async def _(pool):
        assert Path(f"/proc/{await pool.run(Pid())}/oom_score_adj").read_text() == "1000\n"


def test_no_job_is_blamed_for_a_worker_that_died_idle(with_pool):
    @with_pool()
    async def _(pool):
        first = await pool.run(Pid())
        os.kill(first, signal.SIGKILL)
        os.waitid(os.P_PID, first, os.WEXITED | os.WNOWAIT)
        assert await pool.run(Pid()) != first


def test_workers_start_on_demand_up_to_the_size_and_keep_their_affinity(with_pool):
    @with_pool(size=2)
    async def _(pool):
        assert await pool.run(Pid()) == await pool.run(Pid())
        assert len(set(await asyncio.gather(*(pool.run(Pid()) for _ in range(6))))) == 2
        pids = {name: await pool.run(Pid(), name) for name in "ab"}
        assert pids["a"] != pids["b"]
        for name in "bbaab":
            assert await pool.run(Pid(), name) == pids[name]


def test_warm_workers_preload_and_start_up_is_not_charged(with_pool, tmp_path, monkeypatch):
    (tmp_path / "slow.py").write_text("import os, time\nopen(f'{os.getpid()}.pid', 'w').close()\ntime.sleep(1.5)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)

    @with_pool(size=2, timeout=1, preload=("slow",))
    async def _(pool):
        pool.warm(5)
        pool.warm(2)
        until(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
        _, folder, modules = await pool.run(Surroundings())
        assert folder == str(tmp_path) and "slow" in modules and "torch" not in modules

    assert len(list((tmp_path / "logs").iterdir())) == 2


def test_idle_workers_are_ended_and_a_later_job_gets_a_new_one(with_pool):
    @with_pool()
    async def _(pool):
        first = await pool.run(Pid())
        pool.rest()
        assert await pool.run(Pid()) != first


def test_a_worker_that_cannot_start_is_a_resource_error(with_pool, tmp_path):
    (tmp_path / "logs").touch()
    with pytest.raises(ResourceError, match="Could not start a worker"):
        with_pool()(lambda pool: pool.run(Pid()))
    (tmp_path / "logs").unlink()
    with pytest.raises(ResourceError, match=r"while starting.*No module named 'absent_module'"):
        with_pool(preload=("absent_module",))(lambda pool: pool.run(Pid()))


def test_waiting_for_the_device_is_not_charged_but_holding_it_is(with_pool):
    @with_pool(timeout=0.5)
    async def _(pool):
        first = await pool.run(Pid(), timeout=30)
        with device_lock("cpu").held():
            quick = asyncio.create_task(pool.run(Script("with device_lock('cpu').held(): pass")))
            await asyncio.sleep(1)
            assert not quick.done()
        assert await quick == first
        with device_lock("cpu").held():
            slow = asyncio.create_task(pool.run(Script("with device_lock('cpu').held(): time.sleep(60)")))
            await asyncio.sleep(0.2)
        with pytest.raises(JobFailed, match="limit"):
            await slow


@pytest.mark.parametrize("ending", ["timeout", "cancel", "close"])
def test_the_whole_process_group_is_killed(with_pool, tmp_path, ending):
    @with_pool()
    async def _(pool):
        job = Script(f"hang_with_children({str(tmp_path / 'pids')!r})")
        task = asyncio.create_task(pool.run(job, timeout=1 if ending == "timeout" else None))
        pids = await read_pids(tmp_path / "pids")
        if ending == "cancel":
            task.cancel()
        if ending == "close":
            await pool.close()
        with pytest.raises({"timeout": JobFailed, "cancel": asyncio.CancelledError, "close": RuntimeError}[ending]):
            await task
        until(lambda: all(map(is_dead, pids)))
        if ending != "close":
            assert await pool.run(Pid()) not in pids


def test_close_does_not_wait_for_interpreter_teardown(with_pool, tmp_path):
    @with_pool()
    async def _(pool):
        pid = await pool.run(Script(f"import atexit; atexit.register(os.mkdir, {str(tmp_path / 'torn')!r})"))
        await pool.close()
        assert is_dead(pid) and not (tmp_path / "torn").exists()


def test_workers_and_their_children_die_with_a_killed_parent(tmp_path):
    script = f"""
import asyncio
from kopt.workers.pool import Pool
from worker_jobs import Script
asyncio.run(Pool(1, 60, {str(tmp_path)!r}).run(Script("hang_with_children({str(tmp_path / "pids")!r})")))
"""
    with python(script) as parent:
        pids = asyncio.run(read_pids(tmp_path / "pids"))
        assert not any(map(is_dead, pids))
        parent.kill()
    until(lambda: all(map(is_dead, pids)))


@pytest.mark.parametrize("keep", [False, True])
def test_credentials_do_not_reach_workers(with_pool, monkeypatch, keep):
    llm = {"KOPT_API_KEY", "OPENAI_API_KEY"}
    secret = {"HF_TOKEN", "AWS_ACCESS_KEY_ID", "CLIENT_SECRET", "PGPASSWORD", "APP_CREDENTIALS", "my_apikey", "DB_URL"}
    plain = {"TOKENIZERS_PARALLELISM", "MAX_TOKENS", "KEYBOARD", "MONKEY", "TORCH_COMPILE_CACHE_KEY_TAG", "DATA_PATH"}
    for name in llm | secret | plain:
        monkeypatch.setenv(name, "db://user:word@host" if name == "DB_URL" else "value")

    @with_pool(keep_credentials=keep, env={"EXTRA": "1", "KOPT_API_KEY": "value"})
    async def _(pool):
        env, _, _ = await pool.run(Surroundings())
        assert env.keys() & (llm | secret | plain) == (plain | secret if keep else plain)
        assert env["EXTRA"] == "1"
