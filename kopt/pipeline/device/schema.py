"""Plain data that the jobs share with the code that executes them. Imports no torch."""

from msgspec import Struct

from kopt.bundle.precompiled import Machine
from kopt.bundle.schema import Setting
from kopt.capture.schema import Settings, Target
from kopt.graph.ir import Graph
from kopt.graph.regions import Site
from kopt.spec import SpecRef

MOST_AHEAD = 4  # the calls whose baselines are compiled before their gates

# The choices that a bundle keeps for a replacement: its config, and the config of each autotuned kernel by index.
Pinned = tuple[dict[str, Setting], dict[str, int]]


class ModelRef(Struct, frozen=True):
    """Which model a job is for: a SPEC for a worker to load, or the token of a user's model in this process."""

    spec: SpecRef | str
    settings: Settings


class RegionInputs(Struct, frozen=True):
    """A region, and the files that hold its captured inputs."""

    target: Target
    settings: Settings
    graph: Graph
    files: tuple[str, ...]


class Placed(Struct, frozen=True):
    """A candidate that has passed gates 1 and 2, at its sites in a block."""

    source: str
    pinned: Pinned
    sites: tuple[Site, ...]


class Precompiled(Struct, frozen=True):
    """`code` is empty if no graph could be saved. `left_out` says why some were not."""

    machine: Machine
    code: bytes
    left_out: tuple[str, ...]
