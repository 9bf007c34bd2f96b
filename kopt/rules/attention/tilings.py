"""The configs of the attention kernel that are worth timing."""

import math

from msgspec import Struct

from kopt.rules.hardware import Gpu
from kopt.rules.shapes import power_of_two

FEW_QUERIES = 16
# Less what reductions and scales take.
_HOPPER_SHARED, _LEAST_SHARED = 220 * 1024, 96 * 1024
# Of L2, which also holds queries and results.
_HOPPER_CACHE, _LEAST_CACHE = 2**23, 2**21

Config = dict[str, int]


class Work(Struct, frozen=True):
    """`scaled` and `low` are the kernel's SCALED and LOW, and `skips` says whether hidden keys may be skipped.

    `side_bytes` is what masks and other steps load for each score, at most.
    """

    heads: int
    m: int
    n: int
    d: int
    e: int
    scaled: bool
    low: bool
    softmax: bool
    skips: bool
    side_bytes: int


def configs(work: Work, gpu: Gpu) -> list[Config]:
    """The likeliest first. Other GPUs than Hopper get the last, fitted to 99 KB of shared memory."""
    if work.m <= FEW_QUERIES:
        chosen = _few_queries(work, gpu)
    elif work.scaled:
        chosen = _float32(work)
    else:
        chosen = _16_bit(work, gpu)
    chosen, room = (chosen, _HOPPER_SHARED) if gpu.like_hopper else (chosen[-1:], _LEAST_SHARED)
    # The keys' peaks take a launch and a pass, which in 16 bits cost a short row as much as half of its keys.
    skip = {"SKIP": work.scaled or work.n >= 512} if work.skips else {}
    found = [{**_fitted(work, config, room), **skip} for config in chosen]
    if work.skips and work.n <= 1024:
        found.insert(1, found[0] | {"SKIP": not skip["SKIP"]})
    return [config for i, config in enumerate(found) if config not in found[:i]]


def heads_together(work: Work, gpu: Gpu) -> int:
    """How many heads' keys and values stay in L2 side by side."""
    each = int(work.n) * (work.d + work.e) * (4 if work.scaled else 2)
    return max(1, min((_HOPPER_CACHE if gpu.like_hopper else _LEAST_CACHE) // each, 64))


def _fitted(work: Work, config: Config, room: int) -> Config:
    while config["BN"] > 16 and _shared_bytes(work, config) > room:
        config = config | {"BN": config["BN"] // 2}
    return config


def _shared_bytes(work: Work, config: Config) -> int:
    """Operands of a product take a buffer a stage. What passes through registers first takes one fewer."""
    bm, bn, stages = config["BM"], config["BN"], config["STAGES"]
    d, e = _padded(work.d), _padded(work.e)
    held = 4 if work.scaled and work.low else 2
    each = held + 4 * (stages - 1) if work.scaled and not config.get("AHEAD") else held * stages
    return bm * d * held + bn * (d + e) * each + bm * bn * work.side_bytes * max(1, stages - 1)


def _padded(width: int) -> int:
    """A head is held in two parts, each a power of two from 16."""
    first = max(16, 1 << (width.bit_length() - 1))
    return first + (max(16, power_of_two(width - first)) if width > first else 0)


def _tiling(work: Work, bm: int, bn: int, warps: int, stages: int, **others: int) -> Config:
    """Two stages load a block's operands together, and three load them while the block before is in use."""
    bn = min(bn, max(16, power_of_two(work.n)))
    return {"BM": bm, "BN": bn, "WARPS": warps, "STAGES": min(stages, math.ceil(work.n / bn) + 1), **others}


def _few_queries(work: Work, gpu: Gpu) -> list[Config]:
    """Bound by reading the keys, so they are shared out until every multiprocessor has some."""
    bn = 64 if max(work.d, work.e) * (2 if work.scaled else 1) <= 128 else 32
    wanted = min(2 * gpu.multiprocessors // work.heads, work.n // 256, 32) if work.softmax else 1
    whole = _tiling(work, 16, bn, 4, 2 if work.scaled else 3)
    if wanted < 2:
        return [whole]
    return [whole | {"SPLITS": 1 << (wanted.bit_length() - 1)}, *[whole] * (work.n <= 1024)]


def _16_bit(work: Work, gpu: Gpu) -> list[Config]:
    width = max(work.d, work.e)
    portable = _tiling(work, 64, 64 if width <= 128 else 32, 4, 3 if width <= 64 else 2)
    if work.m <= 64 or work.heads * math.ceil(work.m / 128) < gpu.multiprocessors:
        return [_tiling(work, 64, 128 if width <= 64 else 64, 4, 2), portable]
    tall = _tiling(work, 128, 64, 8, 3 if width <= 128 else 2)
    wide = _tiling(work, 128, 128, 8, 2) if work.n > 512 else _tiling(work, 64, 128, 4, 2)
    if (
        (work.skips or work.side_bytes) and work.n > 64 and width <= 64
    ):  # two of these fit a multiprocessor, even if `tall` takes over 128 registers
        wide = _tiling(work, 128, 64, 4, 3)
    return [tall, *[wide] * (width <= 128), portable]


def _float32(work: Work) -> list[Config]:
    """AHEAD makes the halves of k and v once, in passes of their own, and not once for each block of queries."""
    width = max(work.d, work.e)
    portable = _tiling(work, 64, 64 if width <= 32 else 32, 4, 2 if width <= 64 else 1)
    if work.m <= 64:
        return [_tiling(work, 64, 64, 4, 2), portable]
    bn = 64 if width <= 96 else 32
    inside = _tiling(work, 128, bn, 8, 3)
    if work.m <= 256:
        return [inside, portable]
    ahead = _tiling(work, 128, 128 if width <= 32 else bn, 8, 3, AHEAD=True)
    # Two of these fit a multiprocessor, and one's softmax can run beside the other's products.
    paired = _tiling(work, 64, 64 if width <= 32 else 32, 4, 3 if width <= 64 else 2, AHEAD=True)
    return [inside, ahead, paired] if work.m <= 1024 else [ahead, paired]
