"""Products of many rows as a Triton kernel that also computes their epilogue."""

import math
from collections.abc import Iterator

from kopt.bundle.schema import Environment
from kopt.graph.ir import Graph
from kopt.graph.printing import variable
from kopt.graph.regions import Cutter, extract
from kopt.rules import source
from kopt.rules.hardware import Gpu, gpu_of, tilings
from kopt.rules.linear import Linear
from kopt.rules.matmul import groups
from kopt.rules.matmul.groups import Group
from kopt.rules.proposal import Proposal

_KEYWORDS = "BM BN BK TMA STAY WARPS STAGES"
# Narrowing an operand is a pass over it, which only this many uses of each element repay.
_LEAST_USES = 512
# Inductor starts its kernel for these with the pointwise ops before them, which then cost no pass of their own.
_ABSORBING = ("native_layer_norm", "native_group_norm", "_fused_rms_norm", "_softmax", "_log_softmax", "mean", "sum")


def propose(cutter: Cutter, environment: Environment) -> Iterator[Proposal]:
    graph, gpu = cutter.graph, gpu_of(environment)

    def merges(linear: Linear) -> bool:
        _, m, n, _ = linear.sizes(graph)
        return graph.tensor(linear.node).dtype == "float32" or _tiles(m, n, 128, 128) < 2 * gpu.multiprocessors

    for group in groups.groups(cutter, list(groups.products(cutter, environment)), merges):
        if _can_win(cutter, group, environment.frozen) and (site := group.cut(cutter)):
            region = extract(graph, site)
            text, summary = _write(region, groups.renumbered(group, site, region), gpu)
            # The floor of a float32 product assumes TF32's rate and 4 bytes a weight.
            narrowed = graph.tensor(group.values[0]).dtype == "float32"
            yield Proposal("fused_matmul", site, text, summary, uses_triton=True, beats_floor=narrowed)


def _can_win(cutter: Cutter, group: Group, frozen: bool) -> bool:
    """cuBLAS is as fast at a bare 16-bit product, so there must be a pass or a launch to save."""
    graph = cutter.graph
    m, widths, _ = group.sizes(graph)
    weighted = group.linears[0].right in cutter.weight_only
    if graph.tensor(group.values[0]).dtype == "float32":
        # A frozen weight is narrowed only once. cuBLAS multiplies a single row in full float32.
        return sum(widths) >= _LEAST_USES and m >= (2 if weighted and frozen else _LEAST_USES)
    if m <= groups.THIN_ROWS or not weighted:
        return False
    if len(widths) > 1 or (widths[0] % 8 and widths[0] > 128):  # cuBLAS has no fast kernel for unaligned rows
        return True
    return bool(group.chain) and not _absorbed(cutter, group.results[0])


def _absorbed(cutter: Cutter, number: int) -> bool:
    graph = cutter.graph
    return any(
        graph.nodes[user].name in _ABSORBING
        or (
            (graph.nodes[user].kind == "view" or graph.nodes[user].name in ("_to_copy", "pow"))
            and _absorbed(cutter, user)
        )
        for user in cutter.users[number]
    )


def _tiles(m: int, n: int, bm: int, bn: int) -> int:
    return math.ceil(m / bm) * math.ceil(n / bn)


def configs(m: int, n: int, k: int, gated: bool, stays: bool, sides: bool, gpu: Gpu) -> list[dict[str, int]]:
    """Tilings to try, the likeliest first. `n` counts both halves of a gated pair.

    `stays` allows programs that take many tiles, STAY of them on each multiprocessor. `sides` is for an epilogue that
    reads data, which needs shared memory.
    """
    if not gpu.like_hopper:
        chosen = [(128, 128, 32, False, 0, 4, 4), (64, 128, 64, False, 0, 4, 3)]
    elif m <= 64 or _tiles(m, n, 128, 128) <= gpu.multiprocessors // 2:
        chosen = [(64, 64, 128, True, 0, 4, 4), (64, 128, 64, True, 0, 4, 6)]
    elif _tiles(m, n, 128, 128) <= gpu.multiprocessors:
        chosen = [(128, 128, 64, True, 0, 8, 5), (64, 128, 64, True, 0, 4, 4)]
    else:
        # Several programs to a multiprocessor can hide each other's epilogue, and one wide tile loads the least.
        paired = [(128, 128, 64, True, 0, 8, 3), (64, 128, 64, True, 0, 4, 3 if k > 128 else 2)]
        wide = (128, 256, 64, True, 1, 8, 4 - sides) if stays and k < 2048 else (128, 256, 64, True, 0, 8, 4)
        chosen = paired[::-1] if k <= 256 or n <= 128 else [*paired, wide] if k < 2048 else [wide, paired[0]]
    return tilings(_KEYWORDS, *((bm, bn // (1 + gated), *rest) for bm, bn, *rest in chosen))


def _write(region: Graph, group: Group, gpu: Gpu) -> tuple[str, str]:
    m, widths, k = group.sizes(region)
    first, dtype = group.linears[0], region.tensor(group.results[0]).dtype
    narrowed = region.tensor(first.node).dtype == "float32"
    turned = not narrowed and groups.turned(region, group)
    left, hook = variable(region, first.left), groups.hook(region, group)
    run = [
        *source.replay(region, [first.left]),
        f"a = *narrow({left}), {left}" if narrowed else f"a = (packed({left}),)",
    ]
    weights, operands = source.replay(region, [linear.right for linear in group.linears]), []
    for i, linear in enumerate(group.linears):
        right = variable(region, linear.right) + ".mT" * (not turned)
        operands.append([f"b{i}", f"scales{i}", f"wide{i}"] if narrowed else [f"b{i}"])
        weights.append(
            f"{', '.join(operands[i])} = " + (f"*narrow({right}), {right}" if narrowed else f"packed({right})")
        )
    biases = groups.biases(region, group)
    prepare, prepared = [line for lines in biases.values() for line in lines], list(biases)
    if first.right in region.weight_only():
        prepare, prepared = [*weights, *prepare], [*(name for names in operands for name in names), *prepared]
    else:
        run += weights
    arguments = [
        "a",
        str(operands).replace("'", ""),
        f"[{', '.join(sorted(biases))}]",
        str(widths[:1] if group.gated else widths),
    ]
    arguments += [f"torch.{dtype}", hook.arguments, *["turned=True"] * turned]
    arguments.append("PROGRAMS=STAY * MULTIPROCESSORS")
    run += [f"outs = dense({', '.join(arguments)}, **tiling)", groups.returned(region, group)]
    # With a gated pair or an exact path, the compiler would wait for each step of a program that stays.
    stays = not narrowed and dtype != "float32" and len(widths) == 1 and widths[0] % 8 == 0
    parts = [source.configs(configs(m, sum(widths), k, group.gated, stays, bool(hook.run), gpu))]
    # A release of kopt that does not give the count gets a program for each tile.
    parts += source.entry_points(region, prepare, prepared, run, ["*", "STAY", "MULTIPROCESSORS=0", "**tiling"], [hook])
    summary = f"{group.describe(region)}, in one kernel" + " on row-scaled float16, which has TF32's 11 bits" * narrowed
    return source.module(f"{summary}.", parts, ["dense"], [hook]), summary
