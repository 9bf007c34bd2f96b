"""Products of many rows as a Triton kernel that also computes their epilogue."""

import math
from collections.abc import Iterator

from kopt.rules.draft import Call, Code, Draft, Role
from kopt.rules.hardware import Gpu, tilings
from kopt.rules.linear import Linear
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.matmul import groups, joined, passes
from kopt.rules.matmul.groups import Group

_KEYWORDS = "BM BN BK TMA STAY WARPS STAGES"
# Narrowing an operand is a pass over it, which only this many uses of each element repay.
_LEAST_USES = 512


def fused_matmul(graph: RuleGraph) -> Iterator[Draft]:
    def merges(linear: Linear) -> bool:
        return graph.tensor(linear.node).dtype == "float32" or is_small(graph, linear)

    for group in groups.groups(graph, list(groups.products(graph)), merges):
        group = joined.with_cat(graph, group)
        if _can_win(graph, group) and (region := group.region(graph)):
            yield _draft(region, group.inside(region), _saves_much(graph, group))


def is_small(graph: RuleGraph, linear: Linear) -> bool:
    """Whether a launch of its own would leave much of the GPU idle."""
    _, m, n, _ = linear.sizes(graph)
    return _tiles(m, n, 128, 128) < 2 * graph.gpu.multiprocessors


def _can_win(graph: RuleGraph, group: Group) -> bool:
    """cuBLAS is as fast at a bare 16-bit product, so there must be a pass or a launch to save."""
    m, widths, _ = group.sizes(graph)
    weighted = group.linears[0].right in graph.weight_only
    if graph.tensor(group.values[0]).dtype == "float32":
        # A frozen weight is narrowed only once. cuBLAS multiplies a single row in full float32.
        return sum(widths) >= _LEAST_USES and m >= (2 if weighted and graph.environment.frozen else _LEAST_USES)
    if m <= groups.THIN_ROWS or not weighted:
        return False
    if len(widths) > 1 or (widths[0] % 8 and widths[0] > 128):  # cuBLAS has no fast kernel for unaligned rows
        return True
    return bool(group.chain) and not passes.absorbed(graph, group.results[0])


def _saves_much(graph: RuleGraph, group: Group) -> bool:
    _, widths, k = group.sizes(graph)
    return (
        bool(group.chain) and passes.ends(graph, group.results[0]) and passes.repays(widths, sum(widths) + widths[0], k)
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


def _draft(region: Region, group: Group, saves_much: bool) -> Draft:
    (m, widths, k), first, hook = group.sizes(region), group.linears[0], groups.hook(region, group)
    narrowed, dtype = region.tensor(first.node).dtype == "float32", region.tensor(group.results[0]).dtype
    turned = not narrowed and groups.turned(region, group)
    # With a gated pair or an exact path, the compiler would wait for each step of a program that stays.
    within = joined.within(region, group) if group.cat else ()
    stays = not narrowed and dtype != "float32" and len(widths) == 1 and all(n % 8 == 0 for n in (*widths, *within))
    draft = Draft(
        region,
        f"{group.describe(region)}, in one kernel" + " on row-scaled float16, which has TF32's 11 bits" * narrowed,
        kernels=["matmul.kernels.dense", *["matmul.kernels.columns"] * bool(group.cat)],
        hooks=[hook],
        configs=configs(m, sum(widths), k, group.gated, stays, bool(hook.run), region.gpu),
        keywords=["STAY", "MULTIPROCESSORS=0"],  # a release of kopt that gives no count gets a program for each tile
        beats_floor=narrowed or saves_much,  # the floor of a float32 product assumes TF32's rate and 4 bytes a weight
        role=Role.PRODUCT,
    )

    def packed(rows: str) -> str:
        return f"*narrow({rows}), {rows}" if narrowed else f"packed({rows})"

    draft.run += [region.replay([first.left]), f"a = ({packed(region.variable(first.left))},)"]
    right, operands = Code(prepare=[region.replay(linear.right for linear in group.linears)]), []
    for i, operand in enumerate(group.operands(region)):
        names = [f"b{i}", f"scales{i}", f"wide{i}"] if narrowed else [f"b{i}"]
        right.prepare.append(f"{', '.join(names)} = {packed(operand.weight(region) + '.mT' * (not turned))}")
        right.prepared += names
        operands.append(f"[{', '.join(names)}]")
    biases = groups.biases(region, group.operands(region))
    draft.add(right if region.are_weights(first.right) else Code(run=right.prepare), biases)
    arguments = ["a", f"[{', '.join(operands)}]", f"[{', '.join(sorted(biases.prepared))}]"]
    arguments += [str(widths[:1] if group.gated else widths), f"torch.{dtype}", hook.arguments]
    arguments += ["turned=True"] * turned + [f"within={within}"] * bool(within)
    draft.run.append(Call("dense", [*arguments, "PROGRAMS=STAY * MULTIPROCESSORS", "**config"], "outs"))
    draft.add(joined.copies(region, group))
    draft.run.append(groups.returned(region, group))
    return draft
