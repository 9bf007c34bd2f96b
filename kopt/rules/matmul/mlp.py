"""Two narrow 16-bit linear layers and the activation between them as one kernel."""

from collections.abc import Iterator

from kopt.bundle.schema import Environment
from kopt.graph.ir import Graph
from kopt.graph.printing import variable
from kopt.graph.regions import Cutter, extract
from kopt.rules import source
from kopt.rules.hardware import Gpu, gpu_of, tilings
from kopt.rules.matmul import groups, permuted
from kopt.rules.matmul.groups import Group
from kopt.rules.proposal import Proposal

_KEYWORDS = "BM BH WARPS STAGES"
# A program holds whole rows of the operand and of the result, and only rows are shared out among programs.
_MOST_WIDTH = 256
_LEAST_ROWS = 64 * 64


def propose(cutter: Cutter, environment: Environment) -> Iterator[Proposal]:
    graph = cutter.graph
    linears = [x for x in groups.layers_in_16_bits(cutter, environment) if x.sizes(graph)[1] >= _LEAST_ROWS]
    layers = [group for group in groups.groups(cutter, linears, lambda _: False) if not group.gated]
    by_result = {layer.results[0]: layer for layer in layers if permuted.find(graph, layer.chain) is None}
    for down in layers:
        leads = groups.lead_in(graph, down.linears[0].left)
        up = next((by_result[i] for i in leads if i in by_result), None)
        if up is None or not _suits(graph, up, down):
            continue
        if site := down.cut(cutter, [*up.values, *up.chain, *leads[: leads.index(up.results[0])]]):
            region = extract(graph, site)
            up, down = (groups.renumbered(layer, site, region) for layer in (up, down))
            text, summary = _write(region, up, down, gpu_of(environment))
            yield Proposal("fused_mlp", site, text, summary, uses_triton=True)


def _suits(graph: Graph, up: Group, down: Group) -> bool:
    (m, _, k), (rows, (n,), _) = up.sizes(graph), down.sizes(graph)
    same_type = graph.tensor(up.values[0]).dtype == graph.tensor(down.values[0]).dtype
    return same_type and m == rows and max(k, n) <= _MOST_WIDTH


def configs(width: int, gpu: Gpu) -> list[dict[str, int]]:
    """Blocks to try, the likeliest first. Programs that share a multiprocessor hide each other's activations."""
    if not gpu.like_hopper:
        chosen = [(64, 32, 4, 2)]
    elif width <= 128:
        chosen = [(64, 64, 4, 2), (128, 32, 4, 3), (128, 64, 8, 3)]
    else:
        chosen = [(128, 64 if width <= 192 else 32, 8, 3), (64, 32, 4, 3)]
    return tilings(_KEYWORDS, *chosen)


def _write(region: Graph, up: Group, down: Group, gpu: Gpu) -> tuple[str, str]:
    (m, (h,), k), (_, (n,), _) = up.sizes(region), down.sizes(region)
    hooks = [groups.hook(region, up, "prologue"), groups.hook(region, down)]
    biases = groups.vectors(region, {"up_bias": (up.linears[0].bias, h), "down_bias": (down.linears[0].bias, n)})
    prepare = [line for lines in biases.values() for line in lines]
    for name, layer in (("up", up), ("down", down)):
        right = layer.linears[0].right
        prepare += [*source.replay(region, [right]), f"{name} = {variable(region, right)}.mT.contiguous()"]
    dtype = region.tensor(down.results[0]).dtype
    arguments = [variable(region, up.linears[0].left), "up", "down", f"torch.{dtype}", *(x.arguments for x in hooks)]
    arguments += [f"{name}={name}" for name in biases]
    run = [f"outs = two_layers({', '.join(arguments)}, **blocks)", groups.returned(region, down)]
    parts = [source.configs(configs(max(k, n), gpu))]
    parts += source.entry_points(region, prepare, ["up", "down", *biases], run, ["**blocks"], hooks)
    summary = f"{region.tensor(up.values[0]).dtype} {m}x{k} @ {k}x{h} @ {h}x{n}, with the hidden values kept on chip"
    return source.module(f"{summary}.", parts, ["two_layers"], hooks), summary
