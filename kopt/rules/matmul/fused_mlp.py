"""Two narrow 16-bit linear layers and the activation between them as one kernel."""

from collections.abc import Iterator

from kopt.rules.draft import Call, Draft, Role
from kopt.rules.hardware import Gpu, tilings
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.matmul import groups, permuted
from kopt.rules.matmul.groups import Group

_KEYWORDS = "BM BH WARPS STAGES"
# A program holds whole rows of the operand and of the result, and only rows are shared out among programs.
_MOST_WIDTH = 256
_LEAST_ROWS = 64 * 64


def fused_mlp(graph: RuleGraph) -> Iterator[Draft]:
    linears = [x for x in groups.layers_in_16_bits(graph) if x.sizes(graph)[1] >= _LEAST_ROWS]
    layers = [group for group in groups.groups(graph, linears, lambda _: False) if not group.gated]
    by_result = {layer.results[0]: layer for layer in layers if permuted.find(graph, layer.chain) is None}
    for down in layers:
        leads = groups.lead_in(graph, down.linears[0].left)
        up = next((by_result[i] for i in leads if i in by_result), None)
        if up is None or not _suits(graph, up, down):
            continue
        if region := down.region(graph, [*up.values, *up.chain, *leads[: leads.index(up.results[0])]]):
            yield _draft(region, up.inside(region), down.inside(region))


def _suits(graph: RuleGraph, up: Group, down: Group) -> bool:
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


def _draft(region: Region, up: Group, down: Group) -> Draft:
    (m, (h,), k), (_, (n,), _) = up.sizes(region), down.sizes(region)
    draft = Draft(
        region,
        f"{region.tensor(up.values[0]).dtype} {m}x{k} @ {k}x{h} @ {h}x{n}, with the hidden values kept on chip",
        kernels=["matmul.kernels.two_layers"],
        hooks=[groups.hook(region, up, "prologue"), groups.hook(region, down)],
        configs=configs(max(k, n), region.gpu),
        role=Role.PRODUCT,
    )
    biases = groups.vectors(region, {"up_bias": (up.linears[0].bias, h), "down_bias": (down.linears[0].bias, n)})
    draft.prepare += biases.prepare
    for name, layer in (("up", up), ("down", down)):
        draft.prepare.append(region.replay([layer.linears[0].right]))
        draft.keep(name, f"{region.variable(layer.linears[0].right)}.mT.contiguous()")
    draft.prepared += biases.prepared
    arguments = [region.variable(up.linears[0].left), "up", "down", f"torch.{region.tensor(down.results[0]).dtype}"]
    arguments += [*(hook.arguments for hook in draft.hooks), *(f"{name}={name}" for name in biases.prepared)]
    draft.run += [Call("two_layers", [*arguments, "**config"], "outs"), groups.returned(region, down)]
    return draft
