"""Runs async code from a plain function, whose thread stays free for work on a live model.

The loop gets a thread of its own, because the caller's may already be running one, as in a notebook. The model stays on
the caller's, because autocast, grad mode, the current stream and CUDA graphs all belong to a thread.
"""

import asyncio
import queue
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from kopt.workers.disk import disk_fault

T = TypeVar("T")

# An error travels as a value, since futures refuse or convert some exceptions.
_Outcome = tuple[Any, BaseException | None]


class Caller:
    """The thread that called `drive`."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._requests: queue.SimpleQueue[tuple[Callable[[], Any], asyncio.Future[_Outcome]] | None]
        self._requests = queue.SimpleQueue()
        self._finished = False
        self._unanswered: set[asyncio.Future[_Outcome]] = set()
        self._dropped: set[asyncio.Future[_Outcome]] = set()

    async def call(self, fn: Callable[[], T]) -> T:
        """Run fn in the calling thread, after earlier calls. If this is cancelled, a running fn still finishes."""
        answer: asyncio.Future[_Outcome] = self._loop.create_future()
        self._unanswered.add(answer)
        self._requests.put((fn, answer))
        try:
            return _unwrap(await answer)
        finally:
            self._unanswered.discard(answer)

    def _serve(self) -> None:
        while not self._finished:
            try:
                # The timeout lets Python handle a signal that the system gave to another thread.
                request = self._requests.get(timeout=0.1)
            except queue.Empty:
                continue
            if request and not request[1].cancelled() and request[1] not in self._dropped:
                self._run(*request)

    def _run(self, fn: Callable[[], Any], answer: asyncio.Future[_Outcome]) -> None:
        outcome: _Outcome
        try:
            outcome = fn(), None
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # noqa: BLE001 - raised again where the call is awaited
            outcome = None, disk_fault(error) or error
        self._soon(lambda: None if answer.done() else answer.set_result(outcome))

    def _interrupt(self, task: asyncio.Task[Any]) -> None:
        """Cancel the task, and the calls made so far: none of those may start while the loop gets round to it."""
        self._dropped = self._unanswered.copy()
        self._soon(lambda: [future.cancel() for future in (task, *self._dropped)])

    def _finish(self) -> None:
        self._finished = True
        self._requests.put(None)

    def _soon(self, callback: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # The loop has closed, so nothing is waiting.
            self._loop.call_soon_threadsafe(callback)


def drive(main: Callable[[Caller], Awaitable[T]]) -> T:
    """Run main(caller) to its end, and meanwhile serve its calls in this thread.

    Ctrl-C cancels main and waits for its clean-up, which may still make calls. A second Ctrl-C does not wait.
    """
    loop = asyncio.new_event_loop()
    caller = Caller(loop)
    outcome: _Outcome = None, None

    async def start() -> T:
        return await main(caller)

    def run_loop() -> None:
        nonlocal outcome
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:  # It cancels the tasks that main leaves behind.
                outcome = runner.get_loop().run_until_complete(task), None
        except BaseException as error:  # noqa: BLE001 - raised again in the calling thread
            outcome = None, error
        finally:
            caller._finish()

    task = loop.create_task(start())
    thread = threading.Thread(target=run_loop, name="kopt-loop", daemon=True)
    try:
        thread.start()
        caller._serve()
    except BaseException:  # Ctrl-C, or whatever another signal's handler raises.
        caller._interrupt(task)
        if thread.is_alive():
            caller._serve()
        raise
    thread.join()
    return _unwrap(outcome)


def _unwrap(outcome: _Outcome) -> Any:
    value, error = outcome
    if error is not None:
        raise error
    return value
