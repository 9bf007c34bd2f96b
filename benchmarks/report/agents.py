"""What the agents gain, alone on the drawn problems and over the rules on real models, and what they cost."""

import statistics

from benchmarks.report.tables import PAPER_SPEEDUPS, Runs, complete, escaped, table, times
from benchmarks.speed.rows import Row
from benchmarks.speed.sets import DRAWN, SERVING


def agents_section(runs: Runs) -> str:
    """A real model's rows come from one run, so that the same rules are on both sides."""
    lines = []
    for level, problems in DRAWN.items():
        if found := complete(runs, problems, "agents"):
            lines += [_line(row, "") for row in found[1]]
            mean = times(statistics.geometric_mean(row.speedup for row in found[1]))
            lines.append([f"**Level {level}, geomean**", mean, f"The paper has {PAPER_SPEEDUPS[level]}", "", "", ""])
    for case in SERVING:
        found = complete(runs, [case], "bf16-agents")
        if found and (rules := complete({found[0]: runs[found[0]]}, [case], "bf16")):
            lines.append(_line(found[1][0], f"{times(found[1][0].speedup / rules[1][0].speedup)} the rules' speed"))
    head = ["Case", "Speedup", "Beside", "LLM calls", "Tokens", "Replies by"]
    return table(head, lines) if lines else "These have not been timed."


def _line(row: Row, beside: str) -> list[str]:
    use = row.llm
    cost = [str(use.calls), f"{use.prompt_tokens + use.completion_tokens:,}", escaped(use.model)] if use else [""] * 3
    return [row.problem, times(row.speedup), beside, *cost]
