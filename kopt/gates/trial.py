"""The outcome of trying a candidate on its region. Imports no torch."""

from msgspec import Struct

from kopt.bundle.schema import GateResult, Setting, Timing


class Trial(Struct, frozen=True):
    """Gates 1 and 2 on a candidate's best config. If it passed, `timing` compares it with Inductor's code.

    `near_miss` says that this config, or a faster one, fell at the rule for groups, by however much.
    `overlap_ms` is set where it just fails to win alone, and may gain that much by overlapping its neighbours.
    """

    gates: tuple[GateResult, ...]
    config: dict[str, Setting] = {}
    autotune: dict[str, int] = {}
    timing: Timing | None = None
    near_miss: bool = False
    overlap_ms: float = 0.0

    @property
    def may_win(self) -> bool:
        return self.timing is not None and (self.timing.low > 1 or self.overlap_ms > 0)

    @property
    def failure(self) -> GateResult | None:
        return next((gate for gate in self.gates if gate.status == "failed"), None)
