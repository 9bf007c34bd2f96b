"""The build's end of the connection to a Ray cluster: starting the driver, and passing orders to it."""

import asyncio
import contextlib
import importlib.util
import itertools
import os
from pathlib import Path
from urllib.parse import urlsplit

from kopt.errors import Cause, KoptError, ResourceError, UsageError
from kopt.workers.environment import child_environment
from kopt.workers.job import JobFailed
from kopt.workers.process import Worker
from kopt.workers.ray.actor import Outcome
from kopt.workers.ray.driver import Exchange, Join, ListNodes, Order, RayNode

_KNOCK_SECONDS = 5.0
_JOIN_SECONDS = 20.0
_LIST_SECONDS = 60.0
_EXCHANGE_SECONDS = 600.0  # it may put gigabytes into the object store
_POLL_SECONDS = 0.02
# Under `uv run`, Ray would otherwise upload the working folder to every node.
_DRIVER_ENV = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}


class Connection:
    def __init__(self, address: str, log_dir: Path) -> None:
        self._address, self._endpoint, self._log_dir = address, _endpoint(address), log_dir
        self._numbers = itertools.count()
        self._unsent: dict[int, Order] = {}
        self._waiting: dict[int, asyncio.Future[Outcome]] = {}
        self._held = contextlib.AsyncExitStack()

    async def open(self) -> None:
        if importlib.util.find_spec("ray") is None:
            raise UsageError("--ray needs Ray, which is not installed. Run: pip install 'kopt-sdk[ray]'")
        try:
            if self._endpoint:  # Ray itself would keep trying for minutes
                _, knock = await asyncio.wait_for(asyncio.open_connection(*self._endpoint), _KNOCK_SECONDS)
                knock.close()
        except OSError as error:
            why = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or "no answer"
            raise ResourceError(
                f"Nothing answers at the Ray address {self._address}: {why}. Check it with `ray status`."
            ) from None
        env = child_environment(_DRIVER_ENV, keep_credentials=True)  # the cluster may want a token
        self._driver = Worker(self._log_dir, env, preload=("ray",), name="ray")
        self._held.push_async_callback(self._driver.wait)
        self._held.callback(self._driver.kill)
        try:
            await self._driver.run(Join(self._address, str(self._log_dir)), _JOIN_SECONDS)
        except JobFailed as failed:
            why = f"No answer in {_JOIN_SECONDS:g} s" if failed.cause is Cause.TIMEOUT else str(failed).rstrip(".")
            raise ResourceError(
                f"Could not join the Ray cluster at {self._address}. {why}. Check it with `ray status`. This machine "
                "must be one of its nodes, unless the address starts with ray://."
            ) from None

    async def list_nodes(self) -> list[RayNode]:
        """Call this once, before any order."""
        try:
            nodes = await self._driver.run(ListNodes(), _LIST_SECONDS)
        except JobFailed as failed:
            raise self._ended(failed) from None
        self._polling = asyncio.create_task(self._poll())
        self._held.push_async_callback(asyncio.wait, [self._polling])
        self._held.callback(self._polling.cancel)
        return nodes

    async def send(self, order: Order) -> Outcome:
        """Raises ResourceError if the cluster as a whole has gone."""
        number, outcome = next(self._numbers), asyncio.get_running_loop().create_future()
        self._unsent[number], self._waiting[number] = order, outcome
        await asyncio.wait([outcome, self._polling], return_when=asyncio.FIRST_COMPLETED)
        if not outcome.done():
            raise self._ended(self._polling.result())
        return outcome.result()

    async def close(self) -> None:
        """Ray then ends whatever the driver still has on the nodes."""
        await self._held.aclose()

    async def _poll(self) -> KoptError:
        """A worker runs one job at a time, so many orders travel in each. Returns what ended the driver."""
        while True:
            orders, self._unsent = self._unsent, {}
            try:
                outcomes = await self._driver.run(Exchange(orders), _EXCHANGE_SECONDS)
            except KoptError as error:
                return error
            for number, outcome in outcomes.items():
                self._waiting.pop(number).set_result(outcome)
            await asyncio.sleep(_POLL_SECONDS)

    def _ended(self, error: KoptError) -> ResourceError:
        return ResourceError(
            f"The connection to the Ray cluster at {self._address} ended (see {self._driver.log}). "
            f"{str(error).rstrip('.')}. Check `ray status`, and run the command again. It resumes from the journal."
        )


def _endpoint(address: str) -> tuple[str, int] | None:
    if address == "auto":
        return None
    with contextlib.suppress(ValueError):
        bare = address.removeprefix("ray://")
        parts = urlsplit(f"//{bare}")
        if parts.hostname and parts.port and parts.netloc == bare and parts.hostname.encode("idna"):
            return parts.hostname, parts.port
    raise UsageError(f"{address!r} is not a Ray address. Give HOST:PORT, ray://HOST:PORT or auto.")
