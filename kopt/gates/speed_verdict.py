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
