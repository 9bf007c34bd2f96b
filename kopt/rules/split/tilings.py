"""The tilings that a build tries for a product's sizes, the likeliest first."""

import math

from msgspec import Struct

from kopt.rules.hardware import Gpu
from kopt.rules.shapes import power_of_two

Config = dict[str, int]

_HALVES = ("BM", "BN", "BK", "TMA", "WARPS", "STAGES")
# A shorter part of K would spend more on its partial result than it saves.
_SHORTEST_PART = 512


class Shape(Struct, frozen=True):
    batch: int
    m: int
    n: int
    k: int

    def tiles(self, bm: int, bn: int) -> int:
        return self.batch * math.ceil(self.m / bm) * math.ceil(self.n / bn)


def for_halves(sizes: Shape, gpu: Gpu) -> list[Config]:
    """For operands that are split beforehand. The last needs neither TMA nor over 99 KB of shared memory."""
    portable, wide, paired, flat, small = (
        dict(zip(_HALVES, values, strict=True))
        for values in (
            (128, 64, 32, False, 8, 3) if sizes.m > 64 else (64, 64, 32, False, 4, 3),
            (128, 128, 64, True, 8, 3),
            (64, 128, 32, True, 4, 3),  # two programs fit one multiprocessor, and hide each other's stores
            (64, 128, 64, True, 4, 4),
            (64, 64, 64, True, 4, 3),
        )
    )
    if not gpu.like_hopper:
        return [*_walking(sizes, gpu), *_in_parts(portable, sizes, 1, gpu), portable]
    tiles = sizes.tiles(128, 128)
    if min(sizes.m, sizes.n) > 64 and tiles >= gpu.multiprocessors:
        if sizes.k <= 128:
            return [*_walking(sizes, gpu), paired, portable]
        return [wide, paired, portable] if sizes.k <= 512 or tiles < 2 * gpu.multiprocessors else [wide, portable]
    # Small tiles fill the GPU, but read the operands from L2 more often.
    large = small if sizes.n <= 64 else flat if sizes.m <= 64 else wide
    if parted := _in_parts(large, sizes, 1, gpu):
        return [*parted, small, portable]
    return [large if tiles > gpu.multiprocessors // 2 and sizes.k > 512 else small, paired, portable]


def for_stream(sizes: Shape, gpu: Gpu) -> list[Config]:
    """For a right operand that is split as it is read. The last needs neither TMA nor over 99 KB of shared memory."""
    bm = min(128, max(64, power_of_two(sizes.m)))
    # Two programs on a multiprocessor hide each other's splitting, and one wide tile reads the left operand least.
    rows = [((bm, 64, 32, True, 4, 4), 2), ((bm, 128, 64, True, 8, 3), 1)] if gpu.like_hopper else []
    found = []
    for values, resident in [*rows, ((64, 64, 32, False, 4, 3), 2)]:
        config: Config = dict(zip(_HALVES, values, strict=True))
        found += _in_parts(config, sizes, resident, gpu) or [config]
    return found


def for_direct(sizes: Shape, gpu: Gpu) -> list[Config]:
    """For the kernel that splits as it reads. All fit in 99 KB of shared memory."""
    bm, bn, bk = (_block(size) for size in (sizes.m, sizes.n, sizes.k))
    if bm <= 32:
        shapes = [(bm, 64, 64), (bm, 128, 32)]
    elif bn <= 32:
        shapes = [(64, bn, 64), (128, bn, 32)]
    else:
        shapes = [(128, 128, 32), (128, 64, 32), (64, 64, 32)]
    found = []
    for m, n, k in dict.fromkeys((min(m, bm), min(n, bn), min(k, bk)) for m, n, k in shapes):
        config = {"BM": m, "BN": n, "BK": k, "WARPS": 8 if m * n > 128 * 64 else 4, "STAGES": 3}
        found += _in_parts(config, sizes, min(4, 128 * 128 // (m * n)), gpu) or [config]
    return found


def padded_products(sizes: Shape) -> int:
    """The multiplications that tiles of up to 128 x 128 take."""
    bm, bn = _block(sizes.m), _block(sizes.n)
    return sizes.tiles(bm, bn) * bm * bn * math.ceil(sizes.k / 16) * 16


def _block(size: int) -> int:
    return min(128, max(16, power_of_two(size)))


def _in_parts(config: Config, sizes: Shape, resident: int, gpu: Gpu) -> list[Config]:
    """The config with K shared out, if that fills idle multiprocessors, each of which holds `resident` programs."""
    tiles = sizes.tiles(config["BM"], config["BN"])
    parts = min(resident * gpu.multiprocessors // tiles, sizes.k // (_SHORTEST_PART // resident))
    return [config | {"PARTS": parts}] if parts > 1 and sizes.k >= 2 * _SHORTEST_PART else []


def _walking(sizes: Shape, gpu: Gpu) -> list[Config]:
    """For a short K and so many tiles that each program can take several."""
    steps = min(16, sizes.tiles(64, 128) // (4 * gpu.multiprocessors), sizes.m // 64)
    if sizes.k > 64 or steps < 2:
        return []
    return [{"BM": bm, "BN": bn, "WARPS": 4, "STAGES": 3, "STEPS": steps} for bm, bn in ((64, 128), (64, 64))]
