"""Sample bundles and results, with made-up figures, for tests that need no model."""

from kopt.bundle.schema import (
    Argument,
    BuildRecord,
    Bundle,
    CoveredCall,
    Decision,
    DrawResult,
    Environment,
    Evidence,
    GateResult,
    Launch,
    Placement,
    Replacement,
    Stitch,
    StitchedGraph,
    TensorType,
    Timing,
)

SOURCE = "import torch\n\n\ndef run(x, weight):\n    return x @ weight.sum(0)\n"
ENVIRONMENT = Environment("cuda", "NVIDIA H100", "sm_90", "2.11.0+cu128", "3.6.0", {"matmul_tf32": "False"})
TIMING = Timing((2.0, 2.1, 1.9), (1.0, 1.05, 0.95), 2.0, 1.9, 2.1, 1 << 20, 1 << 21, 4096)
DRAWS = (DrawResult("captured", 1, True, 0.5, 1.25, 0.9), DrawResult("negated", 2, True, 1.5))


def sample_gates(calls=1):
    gates = [
        GateResult("static", "passed", replacement="sum-first"),
        GateResult("region", "passed", replacement="sum-first", draws=DRAWS),
    ]
    for call in range(calls):
        gates += [GateResult("model", "passed", call=call, draws=DRAWS)]
        gates += [GateResult("speed", "passed", call=call, timing=TIMING)]
    return tuple(gates)


def sample_placement(layer):
    first = 2 + 2 * layer
    launches = (
        Launch("extern_kernels.mm", "vendor", 0.5, (first,), ("mm",)),
        Launch(f"triton_red_fused_sum_{layer}", "triton", 0.125, (first + 1,), ("sum",)),
    )
    return Placement("sum-first", (first, first + 1), (first - 1, 0), (first + 1,), launches)


def sample_bundle(layers=3, calls=1):
    """One replacement, placed in each layer of each call, and one region that kept its baseline."""
    graph = StitchedGraph("a" * 32, tuple(map(sample_placement, range(layers))))
    covered = tuple(
        CoveredCall((Argument("0", TensorType((8 + call, 64), (64, 1), "float32", "cuda")),), (graph,))
        for call in range(calls)
    )
    replacement = Replacement("sum-first", "b" * 32, "rule:sum_first", "sums the weight before the matmul", {"N": 64})
    decisions = (
        Decision("b" * 32, ("mm", "sum"), layers, 0.625 * layers, 0.25, "faster in the model", "sum-first"),
        Decision("c" * 32, ("relu",), 1, 0.11, 0.1, "at its floor"),
    )
    return Bundle(
        Stitch("example:sample", {"mode": "reduce-overhead"}, covered, (replacement,)),
        {"sum-first": SOURCE},
        (Evidence(ENVIRONMENT, 0, sample_gates(calls)),),
        BuildRecord(decisions),
    )
