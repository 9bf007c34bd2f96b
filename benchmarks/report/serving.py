"""The tables of the serving set, of the untuned models and of whole workloads."""

import statistics
from collections.abc import Sequence

from benchmarks.report.tables import Runs, complete, escaped, latest, milliseconds, table, times
from benchmarks.serving import workload_rows
from benchmarks.speed.rows import FAILURES, Row, Side
from benchmarks.speed.sets import HOST, SERVING, UNTUNED

_MODES = {"bf16": "frozen", "bf16-live": "live"}
_CASES = list(dict.fromkeys([*SERVING, *HOST]))


def serving_section(runs: Runs) -> str:
    """Of each case's last row in each variant."""
    return serving_tables([*latest(runs).values()]) or "The serving set has not yet run on a GPU."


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
        if row.cold and row.busy_s and (cold := colds.get(row.problem)):
            ratios[row.problem] = (seconds := row.busy_s - cold.load_s) / cold.compile_s
            costs = [f"{seconds:.0f} s", f"{cold.compile_s:.0f} s", times(ratios[row.problem])]
        elif not row.predicted:
            continue
        gains = [times(row.predicted), times(row.gated)]
        gains.append(f"{row.predicted / row.gated - 1:+.1%}" if row.predicted and row.gated else "")
        builds.append([row.problem, _MODES[row.variant], *costs, row.side_by_side, *gains, ", ".join(row.rules)])
    if ratios.keys() >= set(SERVING):
        builds.append(["**Median**", "", "", "", times(statistics.median(map(ratios.__getitem__, SERVING))), *[""] * 5])
    call_head = ["Case", "Mode", "Speedup", "Call", "In kernels", "Launches", "Host", "Notes"]
    build_head = ["Case", "Mode", "Cold build", "Cold torch.compile", "Ratio", "Builds at once"]
    build_head += ["Predicted", "Gate 4", "Error", "Rules"]
    return "\n\n".join(table(head, lines) for head, lines in ((call_head, calls), (build_head, builds)) if lines)


def untuned_section(runs: Runs) -> str:
    """Each mode in the first run that holds all of the set, and in the last."""
    columns: dict[str, tuple[str, list[Row]]] = {}
    for variant, mode in _MODES.items():
        if whole := [found for name in sorted(runs) if (found := complete({name: runs[name]}, UNTUNED, variant))]:
            columns |= {f"At first sight, {mode}": whole[0], f"Now, {mode}": whole[-1]}
    lines = [[name, *(times(rows[i].speedup) for _, rows in columns.values())] for i, name in enumerate(UNTUNED)]
    means = (statistics.geometric_mean(row.speedup for row in rows) for _, rows in columns.values())
    lines += [["**Geomean**", *map(times, means)], ["Run", *(escaped(name) for name, _ in columns.values())]]
    return table(["Case", *columns], lines) if columns else "They have not been timed."


def workloads_section(rows: Sequence[workload_rows.Row]) -> str:
    lines = []
    for case, card in dict.fromkeys((row.case, row.machine.card) for row in rows):
        own = list({row.step: row for row in rows if (row.case, row.machine.card) == (case, card)}.values())
        commits = " and ".join(dict.fromkeys(str(row.machine.commit) for row in own))
        ms, speedups = workload_rows.medians(own), workload_rows.speedups(own)
        rival = workload_rows.baseline(ms)
        cells = [milliseconds(ms[step]) if step in ms else "" for step in ("eager", rival)]
        cells += [times(speedups.get(mode)) for mode in workload_rows.LOADED]
        notes = [f"the baseline is `{rival}`"] * bool(rival) + [f"{row.step} failed" for row in own if row.error]
        lines.append([case, *cells, ", ".join(notes), f"{card}, commit {commits}"])
    head = ["Case", "Eager", "torch.compile", "Live", "Frozen", "Notes", "Machine"]
    return table(head, lines) if lines else "They have not been timed."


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
    """A profile that is longer than the call was disturbed, and only its count of launches holds."""
    kernels, launches = side.kernels, str(side.kernels.launches) if side.kernels else ""
    in_kernels = milliseconds(kernels.ms) if kernels and kernels.ms <= side.ms else ""
    return [milliseconds(side.ms), in_kernels, launches, f"{side.host_us:.0f} us"]
