"""What rules take the GPU to be when they choose their tilings."""

from collections.abc import Sequence

from msgspec import Struct

from kopt.bundle.schema import ASSUMED_MULTIPROCESSORS, Environment

HOPPER_BYTES = 2.7e6  # that a kernel moves in a microsecond


class Gpu(Struct, frozen=True):
    """`arch` is 90 for sm_90, and for a CPU, where kernels are compiled for that. It is 0 for other makers' GPUs."""

    arch: int
    multiprocessors: int

    @property
    def like_hopper(self) -> bool:
        """Whether it has TMA, and over 200 KB of shared memory."""
        return 90 <= self.arch < 120


def gpu_of(environment: Environment) -> Gpu:
    other = 90 if environment.device == "cpu" else 0
    arch = int(environment.arch.removeprefix("sm_")) if environment.arch.startswith("sm_") else other
    return Gpu(arch, environment.multiprocessors or ASSUMED_MULTIPROCESSORS)


def tilings(names: str, *rows: Sequence[int]) -> list[dict[str, int]]:
    """A config for each distinct row. `names` are its keywords, with spaces between them."""
    return [dict(zip(names.split(), row, strict=True)) for row in dict.fromkeys(map(tuple, rows))]
