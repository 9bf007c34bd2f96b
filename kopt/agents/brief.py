"""Regions and profiles in words. Shapes, ops and times go into prompts; tensor values and seeds never do."""

from collections.abc import Sequence

from msgspec import Struct

from kopt.agents.prompting import prompt
from kopt.bundle import sizes
from kopt.bundle.schema import Bound, Environment, Launch, Setting
from kopt.graph.ir import Graph
from kopt.graph.printing import as_replacement, describe, variable
from kopt.profile.schema import Counters, KernelCounters

_FROZEN = "Weights are frozen: `prepare` runs once, and is not timed."
_LIVE = "Weights are live: `prepare` runs on every call and is timed. Only its results that read no weight are kept."
_MOST_LAUNCHES = 12


class Part(Struct, frozen=True):
    """A replacement that the rules' result has in a region. `uses` names each site's data, weights and results."""

    prefix: str
    source: str
    summary: str
    config: dict[str, Setting]
    ms: float
    uses: tuple[tuple[str, str, str], ...]


class Brief(Struct, frozen=True):
    """What every agent is told of a region. Times are for one run of it."""

    graph: Graph
    environment: Environment
    ms: float
    floor_ms: float
    memory_bound: bool
    launches: tuple[Launch, ...]
    inductor_source: str
    bounds: tuple[Bound, ...] = ()
    samples: tuple[tuple[sizes.Sizes, Graph], ...] = ()  # in a range, the region at some sizes, the example's first
    parts: tuple[Part, ...] = ()
    ms_with_parts: float = 0.0

    def text(self) -> str:
        slowest = sorted(sorted(enumerate(self.launches), key=lambda pair: -pair[1].ms)[:_MOST_LAUNCHES])
        launches = [f"- {x.name[:80]} ({x.kind}): {x.ms:.4g} ms" for _, x in slowest]
        launches += [f"- and {more} quicker ones"] if (more := len(self.launches) - len(slowest)) else []
        bound = "memory traffic" if self.memory_bound else "arithmetic"
        region = prompt(
            "region",
            target=_target(self.environment),
            graph=as_replacement(self.graph),
            ms=f"{self.ms:.4g}",
            floor_ms=f"{self.floor_ms:.4g}",
            bound=bound + (", leaving out what the model's own kernels compute" if self.graph.launches else ""),
            launches="\n".join(launches) or "- none",
        )
        return f"{region}\n\n{self._range()}" if self.bounds else region

    def parts_text(self) -> str:
        calls = [
            f"- `{part.prefix}run` makes ({results}) from the data ({data}) and the weights ({weights}), "
            f"in {part.ms:.4g} ms with the config {part.config}: {part.summary}."
            for part in self.parts
            for data, weights, results in part.uses
        ]
        return prompt("parts", ms=f"{self.ms_with_parts:.4g}", calls="\n".join(calls))

    def _range(self) -> str:
        varying = [i for i in self.graph.inputs if len({graph.tensor(i) for _, graph in self.samples}) > 1]
        samples = [
            f"- At {sizes.describe(at)}: "
            + ("; ".join(f"{variable(graph, i)} {describe(graph.tensor(i))}" for i in varying) or "none")
            for at, graph in self.samples
        ]
        return prompt(
            "range",
            bounds=" and ".join(f"{bound.min} <= {bound.name} <= {bound.max}" for bound in self.bounds),
            keywords=", ".join(f"`{sizes.SIZE_PREFIX}{name}={size}`" for name, size in self.samples[0][0].items()),
            samples="\n".join(samples),
        )


def _target(environment: Environment) -> str:
    mode = _FROZEN if environment.frozen else _LIVE
    if environment.device == "cpu":
        return f"Target: a CPU. Triton is only interpreted here, so only torch ops can be faster. {mode}"
    allowed = [name for name in ("matmul", "conv") if environment.precision[name] == "tf32"]
    tf32 = f"TF32 is allowed in float32 {' and '.join(allowed)} ops only" if allowed else "TF32 is not allowed"
    versions = f"torch {environment.torch.partition('+')[0]}, Triton {environment.triton}"
    return f"Target: {environment.name} ({environment.arch}), {versions}. {tf32}. {mode}"


def kernel_lines(counters: Counters, most: int) -> str:
    """The slowest kernels, one a line."""
    lines = [_kernel(kernel) for kernel in _slowest(counters)[:most]]
    if counters.source != "ncu":
        lines.append(f"There are no hardware counters: {counters.note}")
    return "\n".join(lines)


def advice_lines(counters: Counters, kernels: int) -> str:
    return "\n".join(
        f"- {kernel.name}, {advice.name}"
        + (f" (estimated {advice.scope} gain {advice.speedup:.0f}%)" if advice.speedup else "")
        + f": {advice.text}"
        for kernel in _slowest(counters)[:kernels]
        for advice in kernel.advice
    )


def _slowest(counters: Counters) -> Sequence[KernelCounters]:
    return sorted(counters.kernels, key=lambda kernel: -(kernel.duration_us or 0.0))


def _kernel(kernel: KernelCounters) -> str:
    facts = {
        "{:.1f} us": kernel.duration_us,
        "compute SOL {:.0f}%": kernel.compute_sol,
        "memory SOL {:.0f}%": kernel.memory_sol,
        "occupancy {:.0f}%": kernel.occupancy,
        "{} registers": kernel.registers,
        "{} bytes spilled": kernel.spilled_bytes,
        "{} bytes shared": kernel.shared_bytes,
        "grid {}": kernel.grid or None,
        "block {}": kernel.block or None,
    }
    return f"- {kernel.name}: " + ", ".join(form.format(value) for form, value in facts.items() if value is not None)
