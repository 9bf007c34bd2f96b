import asyncio
import signal
import threading

import pytest
from worker_jobs import python

from kopt.workers.caller import drive


def throw(error):
    raise error


def test_calls_run_in_the_calling_thread_even_if_its_loop_is_running():
    async def main(caller):
        return threading.get_ident(), await asyncio.gather(*(caller.call(threading.get_ident) for _ in range(3)))

    async def notebook():
        return drive(main)

    loop_thread, call_threads = asyncio.run(notebook())
    assert call_threads == [threading.get_ident()] * 3 and loop_thread != threading.get_ident()


def test_the_loop_goes_on_during_a_call():
    async def main(caller):
        event = threading.Event()
        asyncio.get_running_loop().call_later(0.01, event.set)
        return await caller.call(lambda: event.wait(30))

    assert drive(main) is True


@pytest.mark.parametrize("error", [ValueError("x"), TimeoutError("x"), SystemExit(3)])
def test_exceptions_cross_both_ways_unchanged(error):
    seen = []

    async def main(caller):
        try:
            await caller.call(lambda: throw(error))
        except type(error) as caught:
            seen.append(caught)
            raise

    with pytest.raises(type(error)) as caught:
        drive(main)
    assert seen[0] is error and caught.value is error


def test_a_call_cancelled_before_its_turn_never_runs():
    ran = []

    async def main(caller):
        event = threading.Event()
        first = asyncio.create_task(caller.call(event.wait))
        second = asyncio.create_task(caller.call(lambda: ran.append("second")))
        await asyncio.sleep(0)
        second.cancel()
        event.set()
        await first
        await caller.call(lambda: ran.append("third"))

    drive(main)
    assert ran == ["third"]


def test_an_interrupted_call_drops_those_behind_it_and_clean_up_may_still_call():
    ran = []

    async def main(caller):
        queued = threading.Event()
        asyncio.get_running_loop().call_later(0.01, queued.set)
        try:
            await asyncio.gather(
                caller.call(lambda: queued.wait() and throw(KeyboardInterrupt())),
                caller.call(lambda: ran.append("queued")),
            )
        finally:
            await asyncio.sleep(0.01)
            await caller.call(lambda: ran.append("clean-up"))

    with pytest.raises(KeyboardInterrupt):
        drive(main)
    assert ran == ["clean-up"]


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_waits_for_clean_up_unless_pressed_again(presses):
    script = f"""
import asyncio, signal
from kopt.workers.caller import drive
signal.signal(signal.SIGINT, signal.default_int_handler)
async def main(caller):
    try:
        await caller.call(lambda: None)
        print("running")
        await asyncio.sleep(60)
    finally:
        print("cleaning")
        await asyncio.sleep({0.05 if presses == 1 else 60})
        print("clean")
try:
    drive(main)
except KeyboardInterrupt:
    print("interrupted")
"""
    with python(script) as process:
        for _ in range(presses):
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
        assert process.stdout.read().split() == (["cleaning", "clean"] if presses == 1 else []) + ["interrupted"]
