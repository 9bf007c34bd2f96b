"""A fused attention call whose heads are too wide for one kernel, as two products around a softmax."""

from collections.abc import Iterator

from kopt.graph.open_sizes import varies
from kopt.rules import emitter
from kopt.rules.attention.flash_attention import WIDEST, WIDEST_IN_HALVES
from kopt.rules.attention.match import FUSED, as_attention
from kopt.rules.draft import RETURN, Call, Draft
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.patterns import Op, Value
from kopt.rules.split import tilings

# The scores take up to 12 bytes each, where the fused call took none.
_MOST_SCORES = 2**29
# With fewer queries, the extra launches, and in float32 the splitting of k and v, cost more than is saved.
_FEWEST_QUERIES = 64

_CALL = Op(FUSED, Value("q"), Value("k"), Value("v"))


def wide_attention(graph: RuleGraph) -> Iterator[Draft]:
    for match in _CALL.find(graph) if graph.gpu.arch >= 80 else ():
        if (attention := as_attention(graph, match.root)) is None:
            continue
        (m, n, d, e), (q, k, v) = attention.sizes, (graph.tensor(match[name]).shape for name in "qkv")
        split = attention.dtypes[0] == "float32"
        # N is the second product's K, which decides how the rows of halves are padded.
        fits = q[1] == k[1] == v[1] and q[0] * q[1] * m * n <= _MOST_SCORES and not (split and varies(n))
        wide = max(d, e) > (WIDEST_IN_HALVES if split else WIDEST)
        if wide and m >= _FEWEST_QUERIES and fits and (region := graph.region([match.root])):
            yield _draft(region, region.inner(match.root), tilings.Shape(q[0] * q[1], m, n, d))


def _draft(region: Region, number: int, shape: tilings.Shape) -> Draft:
    call, (_, head_step, row_step, _) = region.nodes[number], region.tensor(region.outputs[0]).stride
    settings = f"SCALE={call.kwargs.get('scale', shape.k**-0.5)}, CAUSAL={bool(call.kwargs.get('is_causal'))}"
    arguments = [region.variables(call.reads()), settings, f"HEADS_INSIDE={head_step < row_step}"]
    summary, operands = (
        f"attention of {shape.batch} heads, {shape.m}x{shape.n}x{shape.k}, as two products",
        region.replay(call.reads()),
    )
    if region.tensor(region.outputs[0]).dtype != "float32":
        last = Call("attend_by_products", arguments, RETURN)
        return Draft(region, summary, kernels=["attention.kernels.wide_products"], run=[operands, last])
    return Draft(
        region,
        f"{summary} on float16 tensor cores",
        kernels=["attention.kernels.wide_heads"],
        hooks=[emitter.no_epilogue()],
        # Both products take the config, so none that suits only the first.
        configs=[x for x in tilings.for_halves(shape, region.gpu) if not x.keys() & {"PARTS", "STEPS"}],
        run=[operands, Call("attend_in_steps", [*arguments, "**config"], RETURN)],
    )
