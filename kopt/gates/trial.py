"""The outcome of trying a candidate on its region. Imports no torch."""

from msgspec import Struct

from kopt.bundle.schema import GateResult, Setting, Timing


class Trial(Struct, frozen=True):
    """Gates 1 and 2 on a candidate's best config. If it passed, `timing` compares it with Inductor's code.

    `near_miss` says that this config, or a faster one, fell at the rule for groups, by however much.
    """

    gates: tuple[GateResult, ...]
    config: dict[str, Setting] = {}
    autotune: dict[str, int] = {}
    timing: Timing | None = None
    near_miss: bool = False

    @property
    def failure(self) -> GateResult | None:
        return next((gate for gate in self.gates if gate.status == "failed"), None)
