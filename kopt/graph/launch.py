"""A launch of one of the model's own Triton kernels, as plain data. Imports no torch.

A LAUNCH node's arguments are an `OwnLaunch` as JSON, which is how fingerprints cover the kernel, and then its tensors.
"""

import ast
from collections.abc import Iterable, Sequence

import msgspec
from msgspec import Struct

from kopt.bundle.parsing import parsed
from kopt.graph.ir import Atom, Graph, Node

_FACTORIES = ("empty", "zeros", "ones", "full")


class Config(Struct, frozen=True):
    """`settings` holds num_warps and num_stages, and whatever else `@triton.autotune` chooses."""

    settings: dict[str, Atom]
    grid: tuple[Atom, ...]


class OwnLaunch(Struct, frozen=True):
    """`source` is a module that defines the kernel `name`. The rest are its arguments, by name."""

    name: str
    source: str
    tensors: tuple[str, ...]
    written: tuple[str, ...]
    scalars: dict[str, Atom]
    configs: tuple[Config, ...]

    @property
    def settings(self) -> dict[str, Atom]:
        """All that is no tensor, under the first config."""
        return self.scalars | self.configs[0].settings


def own_launch(node: Node) -> OwnLaunch:
    return msgspec.json.decode(str(node.args[0]), type=OwnLaunch)


def buffer_of(graph: Graph, users: Sequence[Sequence[int]], number: int) -> list[int]:
    """If the node is memory that the graph has allocated for one reader, or a view of that: the nodes that make it."""
    chain = [number]
    while graph.nodes[chain[-1]].kind == "view":
        chain.append(next(graph.nodes[chain[-1]].reads()))
    shared = any(len(users[i]) > 1 or i in graph.outputs for i in chain)
    return chain if not shared and graph.nodes[chain[-1]].name.removeprefix("new_").startswith(_FACTORIES) else []


def definitions(launches: Iterable[OwnLaunch]) -> str:
    """The kernels' modules as one."""
    parts = dict.fromkeys(ast.unparse(part) for launch in launches for part in parsed(launch.source).body)
    imports = [part for part in parts if part.startswith(("import ", "from "))]
    return "\n\n\n".join(["\n".join(imports), *(part for part in parts if part not in imports)])
