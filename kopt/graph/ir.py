"""A functional ATen graph as plain data, so that it can be hashed, journalled, sent and matched without torch."""

import math
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

_ITEM_BYTES = {"float64": 8, "int64": 8, "complex64": 8, "complex128": 16, "float32": 4, "int32": 4, "uint32": 4}
_ITEM_BYTES |= {"float16": 2, "bfloat16": 2, "int16": 2, "uint16": 2, "uint64": 8}


class Tensor(Struct, frozen=True):
    """A value's type in eager mode: dtype is `float32` or the like, and device is `cpu` or `cuda`."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: str
    device: str

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes of its distinct elements: a broadcast dimension counts once."""
        distinct = math.prod(size for size, step in zip(self.shape, self.stride, strict=True) if step or not size)
        return distinct * _ITEM_BYTES.get(self.dtype, 1)

    @property
    def is_dense(self) -> bool:
        """Whether its elements fill their memory, with no gap and no overlap."""
        steps = sorted((step, size) for size, step in zip(self.shape, self.stride, strict=True) if size > 1)
        return all(step == math.prod(size for _, size in steps[:i]) for i, (step, _) in enumerate(steps))


class Ref(Struct, frozen=True, tag="ref"):
    """The value of an earlier node."""

    node: int


class Const(Struct, frozen=True, tag="const"):
    """What JSON cannot hold: a `torch` attribute (float32, channels_last), a device type, inf or nan, or a digest.

    A kernel's argument may also be a type of `triton`.
    """

    kind: Literal["torch", "device", "float", "opaque", "triton"]
    value: str


Atom = Ref | Const | bool | int | float | str | None
Arg = Atom | tuple[Atom, ...]

# `data` and `weight` are the graph's inputs. No rule rewrites a `fixed` node: it is random, writes an input, has a
# data-dependent shape or is not ATen. Only a LAUNCH among them, with its results, and a WRITE can enter a region.
Kind = Literal["data", "weight", "view", "pointwise", "compute", "fixed"]
# One of the model's own Triton kernels. `launch.py` describes its arguments.
LAUNCH = "kopt.launch"
# Gives an input its new value. These end a graph, so every other node that reads the input sees the old one.
WRITE = "aten.copy_.default"
# A whole `nn.LSTM`, `nn.GRU` or `nn.RNN`, with the time first.
RECURRENT = ("aten.lstm.input", "aten.gru.input", "aten.rnn_tanh.input", "aten.rnn_relu.input")


class Node(Struct, frozen=True):
    """One op, such as `aten.addmm.default` or `getitem`; an input's op is `input`.

    `args` holds the schema's required positional arguments, and `kwargs` the others that differ from their defaults.
    `tensor` is None where the result is not one tensor. `obstacle` says why no replacement could repeat a LAUNCH.
    Fingerprints leave it out, so that a later release may lift it.
    """

    op: str
    kind: Kind
    tensor: Tensor | None
    args: tuple[Arg, ...] = ()
    kwargs: dict[str, Arg] = {}
    obstacle: str = ""

    @property
    def name(self) -> str:
        """`addmm` for `aten.addmm.default`."""
        return self.op.split(".")[1] if "." in self.op else self.op

    @property
    def is_input(self) -> bool:
        return self.kind in ("data", "weight")

    def reads(self) -> Iterator[int]:
        for arg in (*self.args, *self.kwargs.values()):
            for atom in arg if isinstance(arg, tuple) else (arg,):
                if isinstance(atom, Ref):
                    yield atom.node


class Graph(Struct, frozen=True):
    """Nodes in dependency order, inputs first. A node's number is its index.

    A region's `outputs` are its `results`, and then the inputs that are `written`.
    """

    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    @property
    def inputs(self) -> tuple[int, ...]:
        return tuple(i for i, node in enumerate(self.nodes) if node.is_input)

    @property
    def writes(self) -> dict[int, int]:
        """The WRITE of each input that has one."""
        found = {next(node.reads()): i for i, node in enumerate(self.nodes) if node.op == WRITE}
        return {target: i for target, i in found.items() if self.nodes[target].is_input}

    @property
    def results(self) -> tuple[int, ...]:
        return tuple(i for i in self.outputs if not self.nodes[i].is_input)

    @property
    def written(self) -> tuple[int, ...]:
        return tuple(i for i in self.outputs if self.nodes[i].is_input)

    def new_value(self, write: int) -> int:
        return list(self.nodes[write].reads())[-1]

    def without_writes(self) -> "Graph":
        """A region that returns the new values of its inputs instead of writing them."""
        writes = {target: self.writes[target] for target in self.written}
        outputs = (*self.results, *map(self.new_value, writes.values()))
        return Graph(self.nodes[: min(writes.values(), default=len(self.nodes))], outputs)

    def tensor(self, number: int) -> Tensor:
        tensor = self.nodes[number].tensor
        if tensor is None:
            raise ValueError(f"node {number} ({self.nodes[number].op}) is not a single tensor")
        return tensor

    def users(self) -> list[list[int]]:
        """For each node, the nodes that read it."""
        users: list[list[int]] = [[] for _ in self.nodes]
        for i, node in enumerate(self.nodes):
            for read in dict.fromkeys(node.reads()):
                users[read].append(i)
        return users

    def weight_only(self) -> set[int]:
        """The weights, and the nodes that depend on no data."""
        found: set[int] = set()
        for i, node in enumerate(self.nodes):
            if node.kind not in ("data", "fixed") and all(read in found for read in node.reads()):
                found.add(i)
        return found

    def stays(self, number: int) -> bool:
        """Whether the node can enter no region, unless as a WRITE that follows its value."""
        node = self.nodes[number]
        maker = self.nodes[next(node.reads())] if node.op == "getitem" else node
        return node.kind == "fixed" and (maker.op != LAUNCH or bool(maker.obstacle))

    @property
    def launches(self) -> tuple[int, ...]:
        return tuple(i for i, node in enumerate(self.nodes) if node.op == LAUNCH)

    def base(self, number: int) -> int:
        """The node whose memory this one views, or itself."""
        while self.nodes[number].kind == "view":
            number = next(self.nodes[number].reads())
        return number
