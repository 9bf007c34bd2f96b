import fcntl
import itertools
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from worker_jobs import is_dead, python

from kopt.errors import ResourceError
from kopt.workers.lock import DeviceLock, device_lock

PRELUDE = "import os, time\nfrom kopt.workers.lock import device_lock\nlock = device_lock('GPU-1')\n"


@pytest.fixture
def lock(tmp_path, monkeypatch):
    monkeypatch.setenv("KOPT_LOCK_DIR", str(tmp_path / "locks"))
    return DeviceLock("GPU-1")


def is_free(lock, mode=fcntl.LOCK_EX):
    with lock.path.open() as file:
        try:
            fcntl.flock(file, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True


def test_there_is_one_lock_a_name(lock):
    assert device_lock("MIG-a/1") is device_lock("MIG-a/1")
    with lock.held(), device_lock("MIG-a/1").held():
        assert len(list(lock.path.parent.glob("*.lock"))) == 2


def test_held_shared_and_released_nest_in_any_order(lock):
    def state():
        return lock.is_held, is_free(lock, fcntl.LOCK_SH), is_free(lock)

    states = {"held": (True, False, False), "shared": (False, True, False), "released": (False, True, True)}
    with lock.held():
        pass
    for order in itertools.product(states, repeat=4):
        stacks = []
        for mode in order:
            stacks.append((ExitStack(), state()))
            stacks[-1][0].enter_context(getattr(lock, mode)())
            assert state() == states[mode]
        for stack, before in reversed(stacks):
            stack.close()
            assert state() == before


def test_shared_work_runs_side_by_side_and_gives_way_to_a_timing(lock):
    together, timed, busy = threading.Barrier(3, timeout=20), threading.Event(), set()

    def check(name):
        with lock.shared():
            together.wait()
            for _ in range(2000):
                busy.add(name)
                time.sleep(0.01)
                busy.remove(name)
                lock.give_way()
                if timed.is_set():
                    return is_free(lock), lock.is_held

    with ThreadPoolExecutor() as threads:
        checks = [threads.submit(check, name) for name in "ab"]
        together.wait()
        with lock.held():
            time.sleep(0.05)
            assert not busy and not any(one.done() for one in checks)
            timed.set()
        assert [one.result() for one in checks] == [(False, False)] * 2


def test_shared_work_gets_a_turn_though_others_always_want_the_device_alone(lock, monkeypatch):
    monkeypatch.setattr("kopt.workers.lock._PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr("kopt.workers.lock._TURN_SECONDS", 60.0)
    with lock.held():
        releases = []
    lock.before_release = lambda: releases.append(1)
    with lock.path.with_suffix(".queue").open() as queue:
        fcntl.flock(queue, fcntl.LOCK_SH)
        with lock.shared():
            lock.give_way()
            assert not releases and not is_free(lock)


def test_before_release_runs_under_the_lock_at_each_real_release(lock):
    seen = []
    lock.before_release = lambda: seen.append(is_free(lock))
    with lock.held():
        with lock.held():
            pass
        assert seen == []
        with lock.released(), lock.released():
            assert seen == [False]
    assert seen == [False, False]


def test_a_failing_before_release_leaves_the_lock_in_order(lock):
    lock.before_release = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError), lock.held():
        with pytest.raises(ZeroDivisionError), lock.released():
            pass
        assert lock.is_held
    assert is_free(lock)


def test_seconds_count_only_the_time_held(lock, monkeypatch):
    now = 0.0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    with lock.held():
        now += 1
        with lock.released():
            now += 10
        with lock.held():
            now += 2
        assert lock.seconds == 3
    now += 10
    assert lock.seconds == 3


def test_another_thread_cannot_release_the_lock(lock):
    def other():
        with lock.released():
            return lock.is_held, is_free(lock)

    with lock.held(), ThreadPoolExecutor() as threads:
        assert threads.submit(other).result() == (False, False)


def test_threads_and_processes_exclude_each_other(lock, tmp_path):
    counter = tmp_path / "counter"
    counter.write_text("0")
    script = f"""{PRELUDE}
import pathlib, threading
counter = pathlib.Path({str(counter)!r})
def count():
    for _ in range(25):
        with lock.held():
            value = int(counter.read_text())
            time.sleep(0.002)
            counter.write_text(str(value + 1))
threading.Thread(target=count).start()
count()
"""
    for process in [python(script) for _ in range(3)]:
        process.communicate()
    assert counter.read_text() == "150"


def test_a_forked_child_neither_holds_nor_frees_nor_keeps_the_lock(lock):
    script = f"""{PRELUDE}
with lock.held():
    if os.fork():
        time.sleep(60)
    believed = lock.is_held
print(os.getpid(), believed)
time.sleep(60)
"""
    with python(script) as holder:
        child, believed = holder.stdout.readline().split()
        try:
            assert believed == "False" and not is_free(lock)
            holder.kill()
            holder.wait()
            assert is_free(lock) and not is_dead(child)
        finally:
            holder.kill()
            os.kill(int(child), signal.SIGKILL)


@pytest.mark.parametrize(("mode", "next_mode"), [("held", "held"), ("shared", "held"), ("held", "shared")])
def test_a_holder_that_lost_the_lock_by_dying_is_waited_for_until_it_is_gone(lock, mode, next_mode):
    """Its descriptors close before its end, as they do while a driver stops its kernels."""
    code = f"with lock.{mode}():\n os.closerange(3, 99); print(); time.sleep(0.3); os._exit(1)"
    with python(PRELUDE + code) as dying:
        dying.stdout.readline()
        with getattr(lock, next_mode)():
            assert is_dead(dying.pid)
    with lock.held():
        pass
    assert not lock.path.read_bytes().strip()


def test_any_user_may_open_the_file_whatever_the_umask(lock):
    before = os.umask(0o077)
    try:
        with lock.held():
            assert lock.path.stat().st_mode & 0o777 == 0o666
    finally:
        os.umask(before)


def test_an_unusable_folder_is_a_resource_error(lock):
    lock.path.parent.touch()
    with pytest.raises(ResourceError, match="KOPT_LOCK_DIR"), lock.held():
        pass
