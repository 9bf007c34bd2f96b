"""Each KernelBench level's outcomes and GPU-hours, beside those that the KernelOPT paper reports."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from benchmarks.report.tables import Runs, complete, table
from benchmarks.speed.rows import FAILURES, Row
from benchmarks.speed.sets import LEVELS

# From its table 1 and section 5: optimised, matched, fallbacks by cause, and GPU-hours.
PAPER = {
    1: (51, 33, {"not faster": 15, "failed a correctness gate": 1}, 145),
    2: (31, 35, {"mostly cuBLAS": 28, "mostly cuDNN": 6}, 210),
    3: (12, 3, {"mostly cuDNN": 18, "mostly cuBLAS": 9, "nothing compiled": 7, "failed a correctness gate": 1}, 730),
}
# The words of a build's reasons. The first that matches counts.
_CAUSES = {
    "not faster": r"not faster|failed the speed gate",
    "failed a correctness gate": r"failed the \w+ gate",
    "little to save": r"at its floor|could save under",
    "no rule applies": r"no rule applies",
    "nothing compiled": r"launches nothing",
}


def paper_section(runs: Runs) -> str:
    lines = []
    for level, problems in LEVELS.items():
        optimised, matched, causes, hours = PAPER[level]
        found = complete(runs, problems, "float32")
        lines.append([str(level), "kopt", *(_ours(found[1]) if found else ["Not run", *[""] * 4])])
        lines.append([str(level), "Paper", str(optimised), str(matched), _fallbacks(causes), "0", f"About {hours}"])
    return table(["Level", "By", "Optimised", "Matched", "Fallback", "Slower or failed", "GPU-hours"], lines)


def _ours(rows: Sequence[Row]) -> list[str]:
    counts = Counter(row.outcome for row in rows)
    causes = Counter(_cause(row.cause) for row in rows if row.outcome == "fallback")
    bad = sum(row.outcome in (*FAILURES, "slower") for row in rows)
    seconds = [row.device_s for row in rows if row.device_s is not None]
    hours = f"{sum(seconds) / 3600:.2f}" if len(seconds) == len(rows) else "Not recorded"
    return [str(counts["optimised"]), str(counts["matched"]), _fallbacks(causes), str(bad), hours]


def _cause(reason: str) -> str:
    return next((cause for cause, words in _CAUSES.items() if re.search(words, reason)), "other")


def _fallbacks(causes: Mapping[str, int]) -> str:
    listed = ", ".join(f"{count} {cause}" for cause, count in Counter(causes).most_common())
    return f"{sum(causes.values())}: {listed}" if causes else "0"
