"""Gate 4's verdict on a timing. The process that steers a build makes it, so this imports no torch."""

from msgspec import structs

from kopt.bundle.schema import GateResult, Timing

MARGIN = 1.03


def judge_gain(measured: GateResult) -> GateResult:
    """For a build: the median gain is at least 3%, and its interval excludes 1."""
    timing = measured.timing
    if timing is None or (timing.speedup >= MARGIN and timing.low > 1):
        return measured
    return _failed(measured, f"{summary(timing)}; it needs {MARGIN}x, with an interval above 1.")


def is_unclear_under_replay(timing: Timing) -> bool:
    """Our time on the device includes replay's copies, so a small loss there may still hide a gain."""
    return timing.device_ms is not None and timing.device_ms[0] < MARGIN * timing.device_ms[1]


def judge_beside_replay(passed: GateResult, measured: GateResult) -> GateResult:
    """`measured` has the same call, replayed with no replacement, as its baseline."""
    if measured.timing is None:
        return measured
    if measured.timing.low > 1:
        return passed
    return _failed(passed, f"The gain is replay's: the replacements make it {measured.timing.speedup:.2f}x as fast.")


def judge_no_loss(measured: GateResult) -> GateResult:
    """For `verify`: at most 3% slower than the baseline."""
    timing = measured.timing
    if timing is None or timing.speedup * MARGIN >= 1:
        return measured
    return _failed(measured, f"{summary(timing)}, which is over 3% slower. Build again on this hardware.")


def summary(timing: Timing) -> str:
    return f"{timing.speedup:.2f}x the speed of torch.compile (95% interval {timing.low:.2f} to {timing.high:.2f})"


def _failed(measured: GateResult, detail: str) -> GateResult:
    return structs.replace(measured, status="failed", detail=detail)
