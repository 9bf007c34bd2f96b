"""A candidate: a replacement's source, with the results of gates 1 and 2 on its region. Imports no torch."""

import hashlib
import re
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from kopt.bundle.schema import GateResult, Replacement, Timing
from kopt.gates.trial import Trial


@dataclass(frozen=True, eq=False)
class Candidate:
    """`region` is the region's fingerprint. `origin` is `rule:NAME`, `agent:NAME` or `file:NAME`."""

    region: str
    source: str
    origin: str
    summary: str
    trial: Trial

    @property
    def id(self) -> str:
        name = re.sub(r"[^a-z0-9_]+", "_", self.origin.partition(":")[2].lower())[:24]
        return f"{name}-{hashlib.sha256((self.region + self.source).encode()).hexdigest()[:8]}"

    @property
    def replacement(self) -> Replacement:
        return Replacement(self.id, self.region, self.origin, self.summary, self.trial.config, self.trial.autotune)

    @property
    def speedup(self) -> float:
        """Over Inductor's code, on the region alone. It is 0 if the candidate failed."""
        return self.trial.timing.speedup if self.trial.timing else 0.0

    @property
    def gain_ms(self) -> float:
        """Device time saved each time the region runs, as its trial on the region alone estimates it."""
        return gain_ms(self.trial.timing) + self.trial.overlap_ms if self.trial.timing else 0.0

    @property
    def prepared_bytes(self) -> int:
        return self.trial.timing.prepared_bytes if self.trial.timing else 0

    @property
    def temporary_bytes(self) -> int:
        return self.trial.timing.temporary_bytes if self.trial.timing else 0

    @property
    def outcome(self) -> str:
        if failure := self.trial.failure:
            return f"not faster: {failure.detail}" if failure.gate == "speed" else why_dropped(failure)
        return f"{self.speedup:.2f}x on the region alone" if self.trial.timing else "passed"


def gain_ms(timing: Timing) -> float:
    return statistics.median(timing.baseline_ms) * (1 - 1 / timing.speedup)


def best_first(candidates: Iterable[Candidate]) -> list[Candidate]:
    """By gain. Those of one region go by their ratios, as the noise in its baseline can exceed what parts them."""
    by_gain = sorted(candidates, key=lambda c: (-c.gain_ms, c.id, c.summary))
    by_ratio = sorted(by_gain, key=lambda c: -c.speedup)
    queues = {region: iter([c for c in by_ratio if c.region == region]) for region in {c.region for c in by_gain}}
    return [next(queues[candidate.region]) for candidate in by_gain]


def why_dropped(gate: GateResult) -> str:
    """It reads on from the candidate's name."""
    what = "was not timed in the model" if gate.status == "skipped" else f"failed the {gate.gate} gate"
    return f"{what}: {gate.detail}"
