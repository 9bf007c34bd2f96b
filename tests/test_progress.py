"""The estimate of the time left, on a clock that the test moves."""

import asyncio
import types

import pytest

from kopt import progress


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_the_estimate_follows_the_pace_of_finished_steps(clock, capsys):
    shown = progress.Progress(quiet=False)

    async def work():
        clock.now += 40

    shown.say("tracing")
    shown.expect("trials", 0, guess_s=10)
    shown.expect("proofs", 1, guess_s=20)
    shown.recount("trials", 4)
    for stage in ("trials",) * 4 + ("proofs",):
        shown.say(stage)
        asyncio.run(shown.step(stage, work()))
    shown.say("done")
    assert capsys.readouterr().err.splitlines() == [
        "[   0.0 s] tracing",
        "[   0.0 s, about 60 s left] trials",
        "[  40.0 s, about 80 s left] trials",
        "[  80.0 s, about 70 s left] trials",
        "[ 120.0 s, about 50 s left] trials",
        "[ 160.0 s, about 20 s left] proofs",
        "[ 200.0 s] done",
    ]


def test_a_step_that_outlasts_its_guess_raises_the_estimate(clock, capsys):
    shown = progress.Progress(quiet=False)

    async def work():
        clock.now += 120
        shown.say("gate 3")

    shown.expect("proofs", 3, guess_s=5)
    asyncio.run(shown.step("proofs", work()))
    assert capsys.readouterr().err == "[ 120.0 s, about 5 min left] gate 3\n"
