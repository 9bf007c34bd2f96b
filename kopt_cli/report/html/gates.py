"""The page's evidence: each gate's result on each machine, with its draws and samples."""

from kopt.bundle.schema import Bundle, Evidence, GateResult, Timing
from kopt_cli import phrases
from kopt_cli.formatting import milliseconds, plural
from kopt_cli.report.html.markup import Content, Html, badge, table, tag

_TITLES = {
    "static": ("1. Static", "the source is on the allow-list, and it traces, compiles and runs"),
    "region": ("2. Region", "as accurate as its region, on real and hostile inputs"),
    "model": ("3. Model", "the stitched model is as accurate as the model"),
    "speed": ("4. Speed", "the whole model against torch.compile"),
}
_RATIOS = (
    "Errors are measured against float64 and divided by the yardstick: the largest of eager's error, torch.compile's, "
    "one rounding, and the effect of rounding the inputs. Up to 1 is no worse than those. The bounds are 10 for the "
    "largest error (rho), 20 by group of rows, and 4 for RMS (1.5 for 16-bit types)."
)
_MOST_DOTS = 200


def gates(bundle: Bundle) -> list[Html]:
    drawn = any(gate.draws for each in bundle.evidence for gate in each.gates)
    return [tag("p.dim", _RATIOS)] * drawn + [_machine(each) for each in bundle.evidence]


def _machine(each: Evidence) -> Html:
    groups = []
    for name, (title, meaning) in _TITLES.items():
        if results := [_result(gate) for gate in each.gates if gate.gate == name]:
            groups.append(tag("div.group", tag("h4", title, tag("span.dim", f": {meaning}")), results))
    conditions = f"Seed {each.seed}; {phrases.precision(each.environment)}"
    conditions += "" if each.tolerance is None else f"; judged by the looser rule, with tolerance {each.tolerance:g}"
    return tag("article", tag("h3", phrases.conditions(each.environment)), tag("p.dim", conditions), groups)


def _result(gate: GateResult) -> Html:
    flags = (badge(name) for name, raised in (("blind", gate.blind), ("sliced", gate.sliced)) if raised)
    subject = tag("code", phrases.subject_of(gate))
    line = badge(gate.status), flags, subject, " ", tag("span.dim", phrases.gate_summary(gate))
    rows = [
        (
            draw.name,
            badge("passed" if draw.passed else "failed"),
            *map(_ratio, (draw.rho, draw.group_rho, draw.rms_ratio)),
            str(draw.seed),
        )
        for draw in gate.draws
    ]
    failure = tag("pre.prose", gate.detail) if gate.status == "failed" and gate.detail else None
    more = [
        failure,
        table(("Draw", "", "rho", "By group", "RMS", "Seed"), rows, [2, 3, 4, 5]),
        _samples(gate.timing) if gate.timing else None,
    ]
    if not any(more):
        return tag("div.result", line)
    shown = {"open": ""} if gate.status == "failed" or (gate.gate == "speed" and not gate.sizes) else {}
    return tag("details.result", tag("summary", line), more, **shown)


def _ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"


def _samples(timing: Timing) -> Content:
    """Each timed run as a dot on an axis from 0, so that noise and outliers show."""
    most = max((*timing.baseline_ms, *timing.kopt_ms), default=0)
    if most <= 0 or not timing.baseline_ms or not timing.kopt_ms:
        return None
    rows = []
    for name, kind, samples in (("torch.compile", "before", timing.baseline_ms), ("kopt", "after", timing.kopt_ms)):
        spots = sorted({round(max(ms, 0) / most * _MOST_DOTS) / _MOST_DOTS for ms in samples})
        dots = tag("div.dots", (tag(f"i.{kind}", style=f"left:{spot:.1%}") for spot in spots))
        rows.append(
            (
                tag("span", name),
                dots,
                tag("span.number", f"{milliseconds(min(samples))} to {milliseconds(max(samples))}"),
            )
        )
    caption = f"{plural(len(timing.kopt_ms), 'timed run')} of each, on an axis from 0 to {milliseconds(most)}."
    return tag("div.pair", rows), tag("p.dim", caption)
