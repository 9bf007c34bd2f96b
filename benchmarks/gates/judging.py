"""Taking candidates through `kopt check` and through the paper's gates. They share one session."""

import asyncio
import functools
import multiprocessing
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from benchmarks.gates import mutants, paper
from benchmarks.gates.audit import Audit, audit
from benchmarks.gates.cases import KINDS, Case, Released, twin_source
from benchmarks.gates.problems import PROBLEMS, spec
from benchmarks.gates.rows import Part, Row
from kopt.errors import TRANSIENT
from kopt.graph.regions import Cutter, Site
from kopt.graph.replacement import LoadedReplacement
from kopt.options import Options
from kopt.pipeline.check import check_region
from kopt.pipeline.results import CheckResult
from kopt.pipeline.session.session import Session
from kopt.pipeline.session.setup import run_session
from kopt.pipeline.stages.survey import survey_model

T = TypeVar("T")

_SECONDS, _SECONDS_TO_HANG = 300, 15
_CRASHED = Audit(0, 0, within_bounds=False, same_bits=False)


@dataclass(frozen=True)
class Run:
    """`record` gets each row. Those in `done`, by part, problem and name, are not judged again."""

    device: str
    machine: str
    record: Callable[[Row], None]
    done: set[tuple[str, str, str]] = field(default_factory=set)


@dataclass(frozen=True)
class Entry:
    part: Part
    name: str
    source: str
    kind: str = ""
    original: str = ""


def judge_cases(run: Run, cases: Sequence[Case | Released]) -> None:
    """The cases and their twins. Those that hang get a session with a short time limit."""
    kinds = {case.name: kind for kind, members in KINDS.items() for case in members}
    for hangs in (False, True):
        entries: dict[str, list[Entry]] = defaultdict(list)
        for problem, twin in () if hangs else dict.fromkeys((case.problem, case.twin) for case in cases if case.twin):
            entries[problem] += _left(run, problem, [Entry("correct", twin, twin_source(twin))])
        for case in (case for case in cases if case.hangs == hangs):
            entries[case.problem] += _left(
                run, case.problem, [Entry("wrong", case.name, case.source, kinds[case.name])]
            )
        problems = [problem for problem, left in entries.items() if left]
        _judge(run, problems, functools.partial(_whole, entries), _SECONDS_TO_HANG if hangs else _SECONDS)


def judge_mutants(run: Run, problems: Sequence[str], each: int) -> None:
    def entries(problem: str, cutter: Cutter) -> tuple[Site, list[Entry]]:
        rule = mutants.SUBJECTS[problem]
        proposal = mutants.proposal_of(rule, cutter)
        replacement = LoadedReplacement(proposal.source)
        data, weights = PROBLEMS[problem].split(PROBLEMS[problem].tensors(0, "cpu"))
        lines = mutants.lines_run(lambda: replacement.run(data, replacement.prepare(weights)))
        chosen = mutants.sample(mutants.mutants(proposal.source, lines), each)
        changed = [Entry("mutant", x.name, x.source, x.operator, proposal.source) for x in chosen]
        return proposal.site, _left(run, problem, [Entry("correct", rule, proposal.source), *changed])

    _judge(run, problems, entries, _SECONDS)


def judge_by_command(run: Run, case: Case | Released) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "candidate.py")
        path.write_text(case.source, encoding="utf-8")
        command = [sys.executable, "-m", "kopt_cli", "check", "benchmarks.gates.problems:spec", str(path), "--json"]
        command += ["--arg", f"names={case.problem}", "--arg", f"device={run.device}", "--no-speed-gate"]
        ended = subprocess.run(command, capture_output=True, text=True, check=False)
    if ended.returncode > 1 or not ended.stdout:
        raise RuntimeError(f"kopt check ended with status {ended.returncode}: {ended.stderr[-1000:]}")
    result = msgspec.json.decode(ended.stdout, type=CheckResult)
    gate = result.gates[-1].gate if ended.returncode else None
    run.record(Row("command", case.problem, case.name, run.machine, gate=gate, detail=result.gates[-1].detail[:200]))


def _left(run: Run, problem: str, entries: list[Entry]) -> list[Entry]:
    return [entry for entry in entries if (entry.part, problem, entry.name) not in run.done]


def _whole(entries: dict[str, list[Entry]], problem: str, cutter: Cutter) -> tuple[Site, list[Entry]]:
    site = cutter.cut(i for i, node in enumerate(cutter.graph.nodes) if node.kind != "fixed")
    assert site is not None
    return site, entries[problem]


def _judge(
    run: Run, problems: Sequence[str], entries_of: Callable[[str, Cutter], tuple[Site, list[Entry]]], seconds: float
) -> None:
    async def work(session: Session) -> None:
        survey = await survey_model(session)
        for call, problem in enumerate(problems):
            site, entries = entries_of(problem, survey.cutters[call, 0])
            for entry in entries:
                result = await check_region(session, survey, survey.add(call, 0, site), entry.source, "candidate")
                if entry.part == "correct" and not result.passed:
                    raise RuntimeError(f"{entry.name} fails, so its faults show nothing: {result.gates[-1].detail}")
                run.record(await _compared(run, problem, entry, result, seconds))

    # Without gate 4, which would reject every kernel in the interpreter, right or wrong.
    options = Options(speed_gate=False, quiet=True, workers=1, job_timeout=seconds)
    if problems:
        run_session(spec(",".join(problems), run.device), options, work)


async def _compared(run: Run, problem: str, entry: Entry, result: CheckResult, seconds: float) -> Row:
    last = result.gates[-1]
    if entry.part == "mutant" and last.cause in TRANSIENT:
        raise RuntimeError(f"{entry.name} may have failed by the machine's fault: {last.detail} Run again.")
    theirs: str | None = await _apart(seconds, "static", paper.rejection, problem, entry.source, run.device)
    second = None
    if result.passed and entry.original:
        second = await _apart(seconds, _CRASHED, audit, problem, entry.source, entry.original, run.device)
    gate, detail = (None, "") if result.passed else (last.gate, last.detail[:200])
    return Row(entry.part, problem, entry.name, run.machine, entry.kind, gate, detail, theirs, second)


async def _apart(seconds: float, if_lost: T, fn: Callable[..., T], *args: Any) -> T:
    """Calls it in a new process, so that nothing that it overwrites or patches can sway a later verdict."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "triton.runtime.interpreter"])
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(theirs, fn, args))
    process.start()
    theirs.close()
    try:
        # The first message says that the imports are done, which no limit covers.
        await asyncio.to_thread(ours.recv)
        return ours.recv() if await asyncio.to_thread(ours.poll, seconds) else if_lost
    except EOFError:
        return if_lost
    finally:
        process.kill()
        process.join()


def _answer(connection: Connection, fn: Callable[..., object], args: Sequence[object]) -> None:
    connection.send(None)
    connection.send(fn(*args))
