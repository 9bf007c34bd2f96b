"""Gate 4's verdicts over the samples of a range."""

import asyncio
from unittest import mock

import pytest

from kopt.bundle.schema import GateResult, Timing
from kopt.pipeline.stages import gate_4_speed

WRONG = GateResult("speed", "failed", "A timed run gave a wrong answer.")


def timed(speedup, device_ms=None):
    return GateResult("speed", "passed", timing=Timing((), (), speedup, speedup, speedup, device_ms=device_ms))


@pytest.mark.parametrize(
    ("at_smaller", "status", "least"),
    [
        ([timed(1.0)], "passed", 64),
        ([timed(2.0, (1.0, 1.0)), timed(1.0)], "passed", 64),
        ([WRONG], "failed", 0),
        ([timed(2.0, (1.0, 1.0)), WRONG], "failed", 0),
    ],
)
def test_a_slow_size_is_left_to_the_baseline_and_a_wrong_one_fails_the_range(monkeypatch, at_smaller, status, least):
    monkeypatch.setattr(gate_4_speed, "size_products", lambda session, call: [64, 8])
    monkeypatch.setattr(gate_4_speed, "stitch", mock.Mock())
    monkeypatch.setattr(gate_4_speed, "time_model", mock.AsyncMock(side_effect=at_smaller))
    verdicts, found = asyncio.run(gate_4_speed.gate_speed(mock.Mock(), 0, None, timed(2.0, (2.0, 1.0))))
    assert ([verdict.status for verdict in verdicts], found) == ([status], least)


def test_a_call_that_is_not_replayed_is_judged_by_its_whole_time_alone():
    session, speed = mock.Mock(replays=lambda call: False), timed(2.0, (1.0, 1.0))
    assert asyncio.run(gate_4_speed.judge_speed(session, 0, None, speed)) == speed and not session.gate.called
