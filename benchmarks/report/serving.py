"""The tables of the serving set."""

import statistics
from collections.abc import Sequence

from benchmarks.report.tables import Runs, escaped, milliseconds, table, times
from benchmarks.speed.rows import FAILURES, Row, Side
from benchmarks.speed.sets import HOST, SERVING

_MODES = {"bf16": "frozen", "bf16-live": "live"}
_CASES = list(dict.fromkeys([*SERVING, *HOST]))


def serving_section(runs: Runs) -> str:
    """Of the last run that holds any of the set."""
    found = (serving_tables(runs[name]) for name in sorted(runs, reverse=True))
    return next(filter(None, found), "The serving set has not yet run on a GPU, so there are no figures.")


def serving_tables(run: Sequence[Row]) -> str:
    """A mode gets a geomean only once it has all eleven rows, since a part of the set could flatter it."""
    rows = [row for name in _CASES for row in run if row.problem.removesuffix("-tiny") == name]
    built = [row for variant in _MODES for row in rows if row.variant == variant]
    if not built:
        return ""
    calls = [[row.problem, _MODES[row.variant], times(row.speedup), *_call(row)] for row in built]
    for variant, mode in _MODES.items():
        speedups = [row.speedup for row in built if row.variant == variant and row.problem in SERVING]
        if len(speedups) == len(SERVING):
            calls.append(["**Geomean**", mode, times(statistics.geometric_mean(speedups)), *[""] * 5])
    colds = {row.problem: row.torch_compile for row in rows if row.torch_compile}
    builds, ratios = [], {}
    for row in built:
        costs = [""] * 3
        if row.cold and row.build_s and (cold := colds.get(row.problem)):
            ratios[row.problem] = (seconds := row.build_s - cold.load_s) / cold.compile_s
            costs = [f"{seconds:.0f} s", f"{cold.compile_s:.0f} s", times(ratios[row.problem])]
        gains = [times(row.predicted), times(row.gated)]
        gains.append(f"{row.predicted / row.gated - 1:+.1%}" if row.predicted and row.gated else "")
        builds.append([row.problem, _MODES[row.variant], *costs, row.side_by_side, *gains, ", ".join(row.rules)])
    if ratios.keys() >= set(SERVING):
        builds.append(["**Median**", "", "", "", times(statistics.median(map(ratios.__getitem__, SERVING))), *[""] * 5])
    call_head = ["Case", "Mode", "Speedup", "Call", "In kernels", "Launches", "Host", "Notes"]
    build_head = ["Case", "Mode", "Cold build", "Cold torch.compile", "Ratio", "Builds at once"]
    build_head += ["Predicted", "Gate 4", "Error", "Rules"]
    return f"{table(call_head, calls)}\n\n{table(build_head, builds)}"


def _call(row: Row) -> list[str]:
    """Each cell goes from the baseline to kopt."""
    if row.outcome in FAILURES or not row.times:
        return [*[""] * 4, escaped(f"{row.outcome}: {row.cause}")]
    sides = {name: row.times.sides[name] for name in (row.times.baseline, "kopt")}
    notes = ["the baseline uses `freezing`"] * ("freezing" in sides)
    notes += ["`freezing` failed"] * (row.variant == "bf16" and "freezing" not in row.times.sides)
    notes += [f"no CUDA graph for `{name}`" for name, side in sides.items() if side.kernels and not side.kernels.graphs]
    pairs = zip(*map(_figures, sides.values()), strict=True)
    return [*(" to ".join(pair) if all(pair) else "" for pair in pairs), ", ".join(notes)]


def _figures(side: Side) -> list[str]:
    kernels = [milliseconds(side.kernels.ms), str(side.kernels.launches)] if side.kernels else ["", ""]
    return [milliseconds(side.ms), *kernels, f"{side.host_us:.0f} us"]
