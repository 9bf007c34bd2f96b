"""The serving set's cases, what is recorded of them, and their tables."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
import torch
from bundles import sample_bundle
from msgspec import structs

from benchmarks.report.serving import serving_section, serving_tables, untuned_section, workloads_section
from benchmarks.report.tables import panel_builds_section
from benchmarks.serving import workload_rows
from benchmarks.serving.build_depth import compilations
from benchmarks.speed import processes, timing
from benchmarks.speed.cases import expand, model_case
from benchmarks.speed.host import Host
from benchmarks.speed.kernels import covered, profile_kernels, summarise
from benchmarks.speed.measurement import Measurement, Setup
from benchmarks.speed.rows import Cold, Kernels, Machine, Row, Side, Times
from benchmarks.speed.schedule import Size, Task
from benchmarks.speed.sets import SERVING, SETS, UNTUNED
from kopt.bundle.schema import GateResult, Timing
from kopt.bundle.writer import write_bundle
from kopt.capture.spec_loader import load_spec
from kopt.spec import Call, as_calls
from kopt.workers.device import using

MACHINE = Machine("A card", 16, "2.11", "3.6")
SIDES = {"compile": Side(3.0, 300, Kernels(2.5, 211, 1)), "kopt": Side(1.5, 50, Kernels(1.25, 81, 0))}
CPU = torch.device("cpu")


def tiny(name, device="cpu"):
    spec = load_spec(model_case(name, "bf16", device, tiny=True).spec, seed=0)
    return spec.model, as_calls(spec.inputs)[0]


def row(problem, speedup=2.0, **fields):
    times = Times(3.0, 1.5, speedup, (1, 9), 0, sides=SIDES)
    given = {"variant": "bf16-live", "outcome": "fallback", "times": times, "machine": MACHINE}
    return Row(problem=problem, **given | fields)


@pytest.mark.parametrize("name", [*SERVING, *UNTUNED, "bert_single"])
@torch.no_grad()
def test_each_timed_call_gives_the_same_answer(name):
    model, call = tiny(name)
    timer, answers = timing.Timer(call, CPU), []
    run = timer.warmed(model)
    for _ in range(2):
        timer.reset()
        answers.append(run())
    assert answers[0].dtype == torch.bfloat16 and answers[0].isfinite().all()
    assert torch.equal(*answers)


@torch.no_grad()
def test_more_samples_than_a_cache_has_room_for_all_start_at_one_position():
    _, call = tiny("llama_decode")
    position, seen = call.kwargs["cache"].layers[-1].cumulative_length, set()

    def step():
        seen.add(int(position))
        position.add_(1)

    timer = timing.Timer(call, CPU)
    timer.call_ms({"kopt": step}), timer.host_ms({"kopt": step})
    assert seen == {8}


def test_sets_of_real_models_take_their_own_variants():
    pairs = expand(["host", "vae:compile", "serving"], ["tf32"])
    assert pairs[:3] == [("bert_single", "bf16"), ("llama_decode", "bf16"), ("vae", "compile")]
    assert len(pairs) == 13


@torch.no_grad()
def test_freezing_makes_the_weights_constants_and_a_failure_leaves_the_plain_baseline(monkeypatch):
    inputs = []

    def inductor(module, examples, **_):
        inputs.append(len(examples))
        if len(inputs) > 1:
            raise RuntimeError("cannot fold")
        return module

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", inductor)
    for width, sides in ((2, ["freezing"]), (3, [])):
        model = torch.nn.Sequential(torch.nn.Linear(width, 2))
        assert list(timing._freezing(model, {}, timing.Timer(Call(torch.ones(width)), CPU))) == sides
    assert inputs[0] == 1
    assert not torch._inductor.config.freezing


def test_overlapping_kernels_count_once_and_host_events_not_at_all():
    def event(name, start, end, device="CUDA", annotation=False):
        span, kind = SimpleNamespace(start=start, end=end), getattr(torch.autograd.DeviceType, device)
        return SimpleNamespace(name=name, time_range=span, device_type=kind, is_user_annotation=annotation)

    others = [event("cudaGraphLaunch", 0, 900, "CPU"), event("a range", 0, 900, annotation=True)]
    kernels = [event("c", 700, 800), event("a", 100, 400), event("b", 300, 500), event("within", 310, 320)]
    assert summarise([*others, *kernels]) == Kernels(0.5, 4, 1)
    assert summarise(others) is None


@pytest.mark.gpu
def test_a_decode_step_is_profiled_as_one_cuda_graph_with_and_without_freezing():
    device, options = torch.device("cuda", 0), {"triton.cudagraphs": True}
    with using(device):
        model, call = tiny("llama_decode", "cuda")
        timer = timing.Timer(call, device)
        runs = {"compile": timer.warmed(torch.compile(model, options=options))}
        runs |= timing._freezing(model, options, timer)
        for name in ("compile", "freezing"):
            kernels = profile_kernels(name, runs[name], timer.reset)
            assert kernels.graphs == 1 and kernels.launches > 10 and kernels.ms > 0


def test_a_timing_stops_the_runs_processes_at_any_depth_and_no_other(tmp_path):
    def state(pid):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]

    def becomes(pid, states):
        return any(state(pid) in states for _ in range(100_000))

    script = (
        "import subprocess; subprocess.run(['sh', '-c', 'sh -c \"echo \\\\$$; read x\"; :'], start_new_session=True)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as runner:
        worker, host = int(runner.stdout.readline()), Host(runner.pid, str(tmp_path / "pauses"))
        with pytest.raises(ZeroDivisionError), host.alone():
            assert becomes(worker, "T") and state(runner.pid) != "T"
            raise ZeroDivisionError
        assert becomes(worker, "RS")
    assert len((tmp_path / "pauses").read_text().split()) == 1


def test_a_builds_clock_leaves_out_the_pauses(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.speed.host.time", SimpleNamespace(monotonic=lambda: 10.0))
    (tmp_path / "pauses").write_text("1.5\n2.5\n")
    assert Host(os.getpid(), str(tmp_path / "pauses")).seconds() == 6


def test_a_busy_clock_counts_no_wait_and_counts_work_side_by_side_once(monkeypatch):
    second = os.sysconf("SC_CLK_TCK")
    # Each second: one process works, two do, none does, a child ends and goes to its parent, and one works for a half.
    trees = [[1, 0], [2, 1], [2, 1], [3], [3.5]]
    stats = ({pid: [b"0"] * 11 + [b"%d" % (used * second)] for pid, used in enumerate(tree)} for tree in trees)
    monkeypatch.setattr(processes, "_tree", lambda root: next(stats))
    monkeypatch.setattr(processes, "time", SimpleNamespace(monotonic=iter(range(9)).__next__))
    clock = processes.BusyClock(0)
    assert [clock.read() or clock.seconds() for _ in trees] == [1, 2, 2, 2, 2.5] and clock.seconds(1.5) == 1.5


def test_the_panels_median_build_is_a_bound_until_every_problem_has_one():
    rows = [row(name, variant="float32", cold=True, busy_s=float(i + 1)) for i, name in enumerate(SETS["panel"])]
    assert "too few" in panel_builds_section({"a": rows[:25]})
    assert "30 of its 50" in (part := panel_builds_section({"a": rows[2:32]})) and "at most 28 s" in part
    assert "is 26 s" in panel_builds_section({"a": rows})


@pytest.mark.parametrize(
    ("cut", "steps"), [("build", ["build", "build", "timing"]), ("timing", ["build", "timing", "timing"])]
)
def test_a_case_that_was_cut_off_keeps_its_finished_build_or_starts_cold_again(tmp_path, cut, steps):
    taken, bundle = [], sample_bundle()
    speed = GateResult("speed", "passed", call=0, timing=Timing((2.0,), (1.0,), 2.0, 1.9, 2.1, predicted=2.1))
    bundle = structs.replace(bundle, evidence=(structs.replace(bundle.evidence[0], gates=(speed,)),))

    class Pretending(Measurement):
        async def _python(self, step, module, *arguments):
            self._caches.mkdir(parents=True, exist_ok=True)
            taken.append(step)
            if step == cut and taken.count(cut) == 1:
                raise asyncio.CancelledError
            if step == "build":
                write_bundle(bundle, arguments[arguments.index("-o") + 1])
            return msgspec.json.encode(row("").times)

    def measure():
        task = Task(model_case("roberta", "bf16", "cuda", tiny=False), Size(1, 1, 1, 1, 1, 1))
        return asyncio.run(Pretending(task, Setup(MACHINE, tmp_path, tmp_path, 60)).measure())

    with pytest.raises(asyncio.CancelledError):
        measure()
    found = measure()
    assert taken == steps
    assert (found.cold, found.cuda_graphs, found.predicted, found.gated, found.speedup) == (True, True, 2.1, 2, 2)
    measure()
    assert taken[-2:] == ["build", "timing"]


def test_the_tables_join_a_build_with_its_cold_compile_and_sum_up_only_a_whole_set():
    built = [
        row(name, 2.0 ** (i - 4), busy_s=50.0, cold=True, predicted=1.3, gated=1.25) for i, name in enumerate(SERVING)
    ]
    colds = [row(name, variant="compile", torch_compile=Cold(10.0, 20.0), times=None) for name in SERVING]
    text = serving_tables([*built, *colds, row("bert_single", 100.0)])
    call = "| 3.00 ms to 1.50 ms | 2.50 ms to 1.25 ms | 211 to 81 | 300 us to 50 us | no CUDA graph for `kopt` |"
    assert f"| llama_prefill | live | 0.50x {call}" in text
    assert "| vae | live | 40 s | 20 s | 2.00x | 1 | 1.30x | 1.25x | +4.0% |" in text
    assert "| **Geomean** | live | 2.00x |" in text and "| **Median** |  |  |  | 2.00x |" in text
    part = serving_tables([*built[2:], row(SERVING[0], outcome="failed", cause="a | b"), *colds])
    assert "**" not in part and r"| llama_decode | live | 1.00x |  |  |  |  | failed: a \| b |" in part
    assert "not yet run" in serving_section({"a": [row("bert"), *colds]})


def test_a_profile_that_outlasts_its_call_gives_no_time_and_a_build_without_figures_no_row():
    sides = SIDES | {"kopt": structs.replace(SIDES["kopt"], ms=1.0)}
    text = serving_tables([row("vae", times=Times(3.0, 1.0, 3.0, (1, 9), 0, sides=sides))])
    assert "| 3.00 ms to 1.00 ms |  | 211 to 81 |" in text and "Cold build" not in text


def test_the_untuned_models_keep_their_figure_at_first_sight():
    runs = {name: [row(case, speedup) for case in UNTUNED] for name, speedup in (("b", 1.5), ("c", 2.0), ("d", 3.0))}
    text = untuned_section(runs | {"a": [row(UNTUNED[0], 9.0)]})
    assert "| Case | At first sight, live | Now, live |" in text and "| **Geomean** | 1.50x | 3.00x |" in text


def test_a_workload_stands_beside_its_fastest_baseline_and_a_repeated_step_counts_once():
    steps = [("frozen", ()), ("live", ()), ("eager", (9,)), ("compile", (8,)), ("compile-graphs", (6,)), ("live", (4,))]
    rows = [workload_rows.Row("bert", MACHINE, step, ms=ms, error=None if ms else "No.") for step, ms in steps]
    assert (
        "| bert | 9.00 ms | 6.00 ms | 1.50x |  | the baseline is `compile-graphs`, frozen failed |"
        in workloads_section(rows)
    )


def test_depth_sees_what_a_build_compiles():
    with compilations() as spans, using(CPU):
        assert not spans
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert covered(spans) > 0
