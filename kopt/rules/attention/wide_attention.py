"""A fused float32 attention call whose heads are too wide for one kernel, as two split products around a softmax."""

from collections.abc import Iterator

from kopt.bundle.schema import Environment
from kopt.graph.ir import Graph
from kopt.graph.printing import variable
from kopt.graph.regions import Cutter, extract
from kopt.rules import emitter, source
from kopt.rules.attention.flash_attention import WIDEST_IN_HALVES
from kopt.rules.attention.match import as_attention
from kopt.rules.hardware import gpu_of
from kopt.rules.proposal import Proposal
from kopt.rules.split import tilings

# The scores take up to 12 bytes each, where the fused call took none.
_MOST_SCORES = 2**29
# With fewer queries, splitting k and v costs more than the products save.
_FEWEST_QUERIES = 64


def propose(cutter: Cutter, environment: Environment) -> Iterator[Proposal]:
    graph, gpu = cutter.graph, gpu_of(environment)
    for number, node in enumerate(graph.nodes):
        if "scaled_dot_product" not in node.name or number in cutter.weight_only or gpu.arch < 80:
            continue
        attention = as_attention(cutter, number)
        if attention is None or attention.dtypes[0] != "float32":
            continue
        (m, n, d, e), (q, k, v, *_) = attention.sizes, (graph.tensor(i).shape for i in node.reads())
        fits = q[1] == k[1] == v[1] and q[0] * q[1] * m * n <= _MOST_SCORES
        if max(d, e) > WIDEST_IN_HALVES and m >= _FEWEST_QUERIES and fits and (site := cutter.cut([number])):
            sizes = tilings.Sizes(q[0] * q[1], m, n, d)
            # Both products take the config, so none that suits only the first.
            configs = [x for x in tilings.for_halves(sizes, gpu) if not x.keys() & {"PARTS", "STEPS"}]
            summary = f"attention of {sizes.batch} heads, {m}x{n}x{d}, as two products on float16 tensor cores"
            text = _write(extract(graph, site), d, source.configs(configs), summary)
            yield Proposal("wide_attention", site, text, summary, uses_triton=True)


def _write(region: Graph, width: int, configs: str, summary: str) -> str:
    call = region.nodes[next(region.nodes[region.outputs[0]].reads())]
    operands = list(call.reads())
    settings = f"SCALE={call.kwargs.get('scale', width**-0.5)}, CAUSAL={bool(call.kwargs.get('is_causal'))}"
    _, head_step, row_step, _ = region.tensor(region.outputs[0]).stride
    settings += f", HEADS_INSIDE={head_step < row_step}"
    names = ", ".join(variable(region, i) for i in operands)
    run = [*source.replay(region, operands), f"return attend_in_steps({names}, {settings}, **tiling)"]
    parts = [configs, *source.entry_points(region, [], [], run, ["**tiling"])]
    return source.module(f"{summary}.", parts, ["wide_heads"], [emitter.NO_EPILOGUE])
