"""One case from start to row: build, time, and build again if the other choice of CUDA graphs is faster."""

import asyncio
import contextlib
import json
import os
import re
import shutil
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

import kopt
from benchmarks.speed import cold_compile
from benchmarks.speed.host import Host
from benchmarks.speed.processes import BusyClock
from benchmarks.speed.rows import NOISE, Cold, Machine, Row, Times, classify
from benchmarks.speed.schedule import Size, Task
from benchmarks.speed.sets import VARIANTS
from kopt.bundle.schema import BuildRecord, LlmUse
from kopt.errors import RETRY_AT_ONCE, BatchPending, ResourceError, diagnose
from kopt.spec import SpecRef

T = TypeVar("T")

_ROOT = Path(__file__).parents[2]
LEAST_LIMIT = 540  # seconds
_MANY_OPS = 30  # distinct ones: from here on, compiling in parallel repays the processes that it starts
_ROUNDS, _PLANS = 3, 2  # of the agents
_FOLDERS = re.compile(r"(?<![\w.])(/[\w.+@~-]+)+/")


class Request(Struct, frozen=True):
    """What `benchmarks.speed.timing` is asked. A `real` model is timed in more detail."""

    spec: SpecRef
    bundle: str
    size: Size
    host: Host
    try_other: bool
    real: bool = False


@dataclass(frozen=True)
class Setup:
    """What all cases of a run share. Caches go in `scratch`, and bundles, logs and batch files in `keep`."""

    machine: Machine
    scratch: Path
    keep: Path
    limit: float | None
    verify: bool = False
    jobs: int = 1
    llm_model: str | None = None

    @property
    def host(self) -> Host:
        return Host(os.getpid(), str(self.scratch / "pauses"))


class _StepFailed(Exception):
    pass


class Measurement:
    """Runs each step of a case in a process of its own. `usual` is the problem's float32 row, if it has been timed."""

    def __init__(self, task: Task, setup: Setup, usual: Row | None = None) -> None:
        self._case, self._size, self._setup, self._usual = task.case, task.size, setup, usual
        self._caches = setup.scratch / "caches" / task.caches
        self._work = setup.scratch / "work" / task.case.name
        self._bundle, self._log, self._batch = (setup.keep / f"{task.case.name}.{x}" for x in ("kopt", "log", "batch"))
        self._saved = setup.scratch / "work" / f"{task.case.name}.json"
        self._large = task.case.real or task.size.distinct > _MANY_OPS
        self._cores = max(4, setup.machine.cores // (2 * setup.jobs))  # for a large case; alone, as kopt's default
        self._found: dict[str, Any] = {"cold": not self._caches.exists()}
        # Each of its turns on the device waits for a turn of every other case.
        self._limit = setup.limit or max(LEAST_LIMIT, round(max(4, setup.jobs) * task.seconds))
        self._step, self._busy_s = "", 0.0  # of the latest process
        self.short_of_memory = False

    async def measure(self) -> Row:
        """Raises BatchPending while the agents wait for replies."""
        start = time.monotonic()
        try:
            async with asyncio.timeout(self._limit):
                await (self._measure() if VARIANTS[self._case.variant].builds else self._compile())
        except asyncio.CancelledError:
            if self._found["cold"] and not self._saved.exists():  # so that the next run's build is cold too
                shutil.rmtree(self._caches, ignore_errors=True)
            raise
        except TimeoutError:
            self._found |= {"outcome": "timeout", "cause": f"{self._step}: past the limit of {self._limit:g} s"}
        except _StepFailed as failed:
            self._found |= {"outcome": "failed", "cause": _brief(str(failed))}
        self._saved.unlink(missing_ok=True)
        case, wall_s = self._case, round(time.monotonic() - start, 1)
        return Row(
            problem=case.problem, variant=case.variant, machine=self._setup.machine, wall_s=wall_s, **self._found
        )

    async def _compile(self) -> None:
        shutil.rmtree(self._caches, ignore_errors=True)
        graphs = bool(self._case.cuda_graphs)
        request = cold_compile.Request(self._case.spec, self._options(graphs))
        load_s = await self._ask("cold_compile", request, float)
        cold = Cold(round(load_s, 1), round(self._busy_s - load_s, 1))
        self._found |= {"outcome": "compiled", "cold": True, "cuda_graphs": graphs, "torch_compile": cold}

    async def _measure(self) -> None:
        guess = self._usual.cuda_graphs if self._usual else self._size.likes_cuda_graphs
        graphs = guess if self._case.cuda_graphs is None else self._case.cuda_graphs
        known = self._usual is not None and VARIANTS[self._case.variant].has_usual_baseline
        if not self._resume():
            await self._build(graphs)
        if not VARIANTS[self._case.variant].timed:
            self._found["outcome"] = "compiled"
        elif known and not self._found["rules"]:
            self._found["outcome"] = "fallback"
        else:
            await self._compare(self._found["cuda_graphs"], try_other=self._case.cuda_graphs is None and not known)
        if self._setup.verify:
            await self._kopt("verify", str(self._bundle))
            self._found["verified"] = True

    async def _compare(self, graphs: bool, try_other: bool) -> None:
        times = await self._time(try_other)
        if times.other_baseline_ms and times.other_baseline_ms < times.baseline_ms * (1 - NOISE):
            await self._build(not graphs)
            times = msgspec.structs.replace(await self._time(try_other=False), other_baseline_ms=times.baseline_ms)
        self._found |= {"times": times, "outcome": classify(bool(self._found["rules"]), times.speedup)}

    def _resume(self) -> bool:
        """Takes up the build of an earlier run that ended before it had timed the bundle."""
        with contextlib.suppress(OSError, msgspec.DecodeError):
            machine, found = msgspec.json.decode(self._saved.read_bytes(), type=tuple[Machine, dict[str, Any]])
            if machine == self._setup.machine and self._bundle.exists():
                llm = msgspec.convert(found["llm"], LlmUse | None)
                self._found = found | {"rules": tuple(found["rules"]), "llm": llm}
                return True
        return False

    def _options(self, graphs: bool) -> dict[str, Any]:
        return VARIANTS[self._case.variant].options | ({"triton.cudagraphs": True} if graphs else {})

    async def _build(self, graphs: bool) -> None:
        variant, options, host = VARIANTS[self._case.variant], self._options(graphs), self._setup.host
        flags = [f"--compile-option={key}={json.dumps(value)}" for key, value in options.items()]
        flags.append("--live" if variant.live else "--frozen")
        self._found["cuda_graphs"] = graphs
        flags += [] if variant.rules else ["--rules=none"]
        if variant.agents:
            flags += [f"--llm-batch={self._batch}", f"--llm-model={self._setup.llm_model}"]
            flags += [f"--iterations={_ROUNDS}", f"--plans={_PLANS}", f"--memory-file={self._work / 'memory.json'}"]
        else:
            shutil.rmtree(self._work, ignore_errors=True)  # a journal would replay old timings
        start = host.seconds()
        await self._kopt("build", f"--vendor={variant.vendor}", "-o", str(self._bundle), *flags)
        self._found.setdefault("build_s", round(host.seconds() - start, 1))
        self._found.setdefault("busy_s", round(self._busy_s, 1))
        bundle = kopt.inspect(self._bundle)
        rules = sorted({one.origin.removeprefix("rule:") for one in bundle.stitch.replacements})
        blind = any(gate.blind for gate in bundle.evidence[0].gates if gate.gate == "model")
        self._found |= {"rules": tuple(rules), "blind": blind, "cause": "" if rules else _why_kept(bundle.build)}
        self._found["llm"] = bundle.build.llm
        timing = next((gate.timing for gate in bundle.evidence[0].gates if gate.gate == "speed"), None)
        self._found["gated"] = timing and round(timing.speedup, 3)
        self._found["predicted"] = timing and timing.predicted and round(timing.predicted, 3)
        library = any(launch.kind == "vendor" for graph in bundle.build.profiles for launch in graph.launches)
        self._found["invariant"] = bool(self._size.flops) and not (library or any(self._size.flops.values()))
        # A candidate that ran out of memory is dropped, and the build goes on to a result that is too low.
        self.short_of_memory |= any(tried.cause in RETRY_AT_ONCE for tried in bundle.build.tried)
        if not self.short_of_memory:
            self._saved.parent.mkdir(parents=True, exist_ok=True)
            self._saved.write_bytes(msgspec.json.encode((self._setup.machine, self._found)))

    async def _time(self, try_other: bool) -> Times:
        request = Request(self._case.spec, str(self._bundle), self._size, self._setup.host, try_other, self._case.real)
        return await self._ask("timing", request, Times)

    async def _ask(self, step: str, request: Struct, answer: type[T]) -> T:
        printed = await self._python(step, f"benchmarks.speed.{step}", msgspec.json.encode(request).decode())
        return msgspec.json.decode(printed.splitlines()[-1], type=answer)

    async def _kopt(self, command: str, *arguments: str) -> None:
        spec = self._case.spec
        workers = self._cores if self._large else 2
        flags = [f"--device={spec.device}", f"--work-dir={self._work}", f"--workers={workers}"]
        flags += [f"--arg={key}={json.dumps(value)}" for key, value in spec.args.items()]
        await self._python(command, "kopt_cli", command, *arguments, spec.text, *flags)

    async def _python(self, step: str, module: str, *arguments: str) -> bytes:
        self._step = step
        self._caches.mkdir(parents=True, exist_ok=True)
        # The user's own settings would change what is measured, or call an LLM.
        env = {key: value for key, value in os.environ.items() if key == "KOPT_LOCK_DIR" or not key.startswith("KOPT_")}
        env |= {"TORCHINDUCTOR_CACHE_DIR": f"{self._caches}/inductor", "TRITON_CACHE_DIR": f"{self._caches}/kernels"}
        env |= {"TORCHINDUCTOR_COMPILE_THREADS": str(self._cores if self._large else 1), "OMP_NUM_THREADS": "1"}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_ROOT), env.get("PYTHONPATH")]))
        with self._log.open("ab+", buffering=0) as log:
            start = log.tell()
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", module, *arguments),
                stdout=asyncio.subprocess.PIPE,
                stderr=log,
                env=env,
                cwd=self._caches,
                start_new_session=True,
            )
            try:
                with BusyClock(process.pid).running() as clock:
                    printed, _ = await process.communicate()
                self._busy_s = clock.seconds()
            finally:
                if process.returncode is None:
                    self._setup.host.resume()  # a stopped process would not notice its parent's end
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)  # kopt's workers die with it
                    await process.wait()
                if process.returncode and step == "timing":
                    self._setup.host.resume()
            log.seek(start)
            said = log.read().decode(errors="replace").strip().splitlines()
            log.write(printed)
        if process.returncode == BatchPending.exit_code:
            raise BatchPending(f"waits for replies in {self._batch}")
        if process.returncode:
            last = next((line for line in reversed(said) if line.startswith("kopt: ") or "Error" in line), "")
            self.short_of_memory |= process.returncode == ResourceError.exit_code or diagnose(last) is not None
            raise _StepFailed(f"{step} exited with {process.returncode}: {last or 'see its log'}")
        return printed


def _why_kept(record: BuildRecord) -> str:
    """What became of the region with the most time above its floor."""
    if not record.decisions:
        return _brief(" ".join(record.notes))
    worst = max(record.decisions, key=lambda decision: decision.ms - decision.floor_ms)
    return _brief(f"{', '.join(list(dict.fromkeys(worst.ops))[:4])}: {worst.reason}")


def _brief(text: str) -> str:
    """Fit for publishing: one short line, without this machine's folders."""
    return _FOLDERS.sub("", " ".join(text.split()))[:200]
