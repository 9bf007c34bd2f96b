"""The model's own kernel, unchanged, under other block sizes, warps and stages.

These are two rules because a wrong guess at blocks can crash a candidate, while `launch_options` keeps the original's.
"""

import math
from collections.abc import Iterator, Sequence

from kopt.graph.launch import OwnLaunch, definitions, own_launch
from kopt.graph.printing import body_of
from kopt.rules.draft import Draft
from kopt.rules.launches.blocks import Block, Kernel
from kopt.rules.matching import Region, RuleGraph

Config = dict[str, int]

_MOST_CONFIGS = 16
_LEAST_FOR_DOT = 16
# Rows, columns, depth in 16-bit values, warps and stages.
_PRODUCT_TILES = (
    (128, 128, 64, 8, 3), (128, 256, 64, 8, 3), (256, 128, 64, 8, 3), (128, 128, 64, 4, 4), (128, 128, 32, 8, 4),
    (128, 64, 64, 4, 4), (64, 128, 64, 4, 4), (128, 64, 32, 4, 3), (64, 128, 32, 4, 3), (64, 64, 64, 4, 4),
    (64, 64, 128, 4, 3), (64, 64, 32, 4, 3), (64, 32, 64, 4, 4), (32, 64, 64, 4, 4), (32, 32, 64, 2, 4),
    (16, 64, 128, 4, 4),
)  # fmt: skip
# Values in a program's block, and warps.
_OTHER_TILES = (
    (2048, 4), (1024, 4), (4096, 8), (8192, 8), (512, 4), (4096, 4), (2048, 8), (16384, 16), (8192, 16), (256, 2),
)  # fmt: skip


def block_sizes(graph: RuleGraph) -> Iterator[Draft]:
    for region, launch in _launches(graph):
        if resized := list(_resized(region, kernel := Kernel(launch))):
            yield _draft(region, launch, "block sizes", resized, kernel.grid())


def launch_options(graph: RuleGraph) -> Iterator[Draft]:
    for region, launch in _launches(graph):
        kernel = Kernel(launch)
        own = {name: kernel.numbers[name] for name in ("num_warps", "num_stages")}
        stages = (own["num_stages"], 1, 3, 5) if kernel.loops else (own["num_stages"],)
        others = ({"num_warps": warps, "num_stages": n} for n in stages for warps in (4, 8, 2, 16, 1))
        yield _draft(region, launch, "warps and stages", [own, *others])


def _launches(graph: RuleGraph) -> Iterator[tuple[Region, OwnLaunch]]:
    """None across a range, since the graph holds a launch's grid and arguments as numbers."""
    for number in () if graph.sizes else graph.graph.launches:
        if region := graph.region([number]):
            yield region, own_launch(graph.nodes[number])


def _draft(region: Region, launch: OwnLaunch, tuned: str, configs: Sequence[Config], grid: str = "") -> Draft:
    return Draft(
        region,
        f"{launch.name} with other {tuned}",
        own_kernels=definitions([launch]),
        configs=list({tuple(config.items()): config for config in configs}.values())[:_MOST_CONFIGS],
        keywords=list(configs[0]),
        run=[*body_of(region.graph, list(configs[0]), grid)],
    )


def _resized(region: Region, kernel: Kernel) -> Iterator[Config]:
    dimensions = kernel.dimensions()
    tensors = [region.tensor(i) for i in region.nodes[region.graph.launches[0]].reads()]
    lengths = {size for tensor in tensors for size in (*tensor.shape, tensor.numel)}
    wide = tensors[0].dtype in ("float32", "float64")
    others = _for_others(len(dimensions), kernel.fixed, kernel.numbers["num_stages"])
    least = _LEAST_FOR_DOT if kernel.multiplies else 1
    original = {block.name: block.size for block in kernel.blocks}
    for sizes, warps, stages in _for_products(wide) if kernel.multiplies else others:
        pairs = zip(dimensions, sizes, strict=False)
        fitted = {block.name: _fitted(block, size, lengths, least) for blocks, size in pairs for block in blocks}
        if original | fitted != original:
            yield original | fitted | {"num_warps": warps, "num_stages": stages}


def _for_products(wide: bool) -> Iterator[tuple[Sequence[int], int, int]]:
    for rows, columns, depth, warps, stages in _PRODUCT_TILES:
        yield (rows, columns, depth // 2 if wide else depth), warps, stages


def _for_others(blocks: int, fixed: int, stages: int) -> Iterator[tuple[Sequence[int], int, int]]:
    """All of a tile in the last block, then shared with the first, since either may run along memory."""
    for share, count in ((0.0, 8), (0.2, 3), (0.5, 3), (0.8, 2)) if blocks > 1 else ((0.0, len(_OTHER_TILES)),):
        for values, warps in _OTHER_TILES[:count]:
            bits = max(values // fixed, 1).bit_length() - 1
            first = round(bits * share)
            yield [*[1 << first, *[1] * blocks][: blocks - 1], 1 << (bits - first)], warps, stages


def _fitted(block: Block, size: int, lengths: set[int], least: int) -> int:
    """No larger than it need be. Without a mask, it must divide all that the original divided."""
    size = min(size, 1 << ((block.extent or max(lengths)) - 1).bit_length())
    if not block.masked:
        divided = [block.extent] if block.extent else [n for n in lengths if n % block.size == 0]
        size = math.gcd(size, *divided or [block.size])
    return size if size >= least else block.size
