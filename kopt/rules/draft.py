"""A draft: a replacement in parts, before it is rendered to source. Rules return drafts, and build on each other's."""

import dataclasses
import enum
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from kopt.bundle.schema import Setting
from kopt.graph.open_sizes import varies
from kopt.rules.matching import Region, Replay, RuleGraph

Config = Mapping[str, Setting]
RETURN = "return"


class Call(Struct, frozen=True):
    """`into = function(arguments)`, or a launch if it has a `grid`. It is made only `when` that condition holds.

    A nested draft gets its own copy, under another name, of each generated function and of each function in a kernel
    file that leads to a hook. So these are called by a Call, and all others may be written in plain statements.
    `part` is the nested draft whose `prepare` or `run` is called.
    """

    function: str
    arguments: Sequence[object]
    into: str = ""  # variables, RETURN or nothing
    grid: str = ""
    when: str = ""
    part: "Draft | None" = None


# A line of Python, in which a size that varies is written as its formula.
Statement = str | Replay | Call


class Function(Struct, frozen=True):
    """A generated function. It takes the place of a kernel file's function of the same name."""

    name: str
    parameters: Sequence[str]
    body: Sequence[Statement]
    jit: bool = True


@dataclass(kw_only=True)
class Code:
    """Statements for `prepare`, the variables that it passes on, and statements for `run`."""

    prepare: list[Statement] = field(default_factory=list)
    prepared: list[str] = field(default_factory=list)
    run: list[Statement] = field(default_factory=list)

    def keep(self, name: str, value: str) -> None:
        """Works out a value in `prepare`, for `run` to use."""
        self.prepare += [f"{name} = {value}"] if value != name else []
        self.prepared += [name] if name not in self.prepared else []

    def add(self, *others: "Code") -> None:
        for other in others:
            self.prepare += other.prepare
            self.prepared += other.prepared
            self.run += other.run


@dataclass
class Hook(Code):
    """What a kernel calls by `name`, such as its epilogue, with the code that makes its `operands`."""

    name: str
    functions: list[Function] = field(default_factory=list)
    operands: list[str] = field(default_factory=list)
    _sizes: dict[int, str] = field(default_factory=dict)

    def operand(self, value: str, early: bool = False) -> str:
        """A further operand, which is worked out in `prepare` if `early`, and else in `run`."""
        self.operands.append(name := f"{self.name}_{len(self.operands)}")
        if early:
            self.keep(name, value)
        else:
            self.run.append(f"{name} = {value}")
        return name

    def size(self, size: int) -> str:
        """A size, for the hook's functions. One that varies becomes an operand."""
        if varies(size) and size not in self._sizes:
            self._sizes[size] = self.operand(str(size))
        return self._sizes.get(size, str(size))

    @property
    def arguments(self) -> str:
        """The operands as a tuple, for `run` to give the launcher."""
        return f"({', '.join(self.operands)}{',' * (len(self.operands) == 1)})"


class Role(enum.Enum):
    """What a draft is to the nodes that it takes. One draft can displace those of a role."""

    PRODUCT = enum.auto()  # a kernel for products that it takes one by one
    LAYER = enum.auto()  # a kernel for one convolution, pool or norm, in the layout that eager gives it
    STRETCH = enum.auto()  # convolutions, and all between them, in another layout
    OTHER = enum.auto()


class Variant(Struct, frozen=True):
    """Other values for a draft's constants, to try if it only just fails gate 2."""

    summary: str
    constants: Mapping[str, Setting]


@dataclass
class Draft(Code):
    """The inputs of `prepare` and `run`, and the nodes that they replay, go by the region's variables.

    `run` takes the config as `**config`, and each dimension of a range as a keyword such as `size_batch`.
    """

    region: Region
    summary: str
    _: dataclasses.KW_ONLY
    kernels: Sequence[str] = ()  # modules under kopt.rules, such as "matmul.kernels.thin"
    hooks: Sequence[Hook] = ()
    functions: Sequence[Function] = ()
    own_kernels: str = ""  # the model's, as they were traced
    configs: Sequence[Config] = ()  # the likeliest first
    keywords: Sequence[str] = ()  # that `run` takes by name
    constants: Mapping[str, Setting] = field(default_factory=dict)
    variant: Variant | None = None
    # Whether the kernels take what they mark as `spatial` at run time, because an image's size or a length varies.
    spatial_varies: bool = False
    # It does less work than the region states, or saves a whole pass, so it is worth trying on a region near its floor.
    beats_floor: bool = False
    role: Role = Role.OTHER
    # Nodes of the whole graph that it does so much better that drafts of these roles are not worth a trial there.
    displaces: Mapping[Role, Collection[int]] = field(default_factory=dict)

    def inputs(self, kind: str) -> list[str]:
        """The variables of the region's `data` or `weight` inputs, in order."""
        return [self.region.variable(i) for i in self.region.inputs if self.region.nodes[i].kind == kind]

    def whole(self) -> Code:
        """Its code after its hooks'. If there is a `prepare`, the weights that `run` replays pass through it."""
        code = Code()
        code.add(*self.hooks)
        prepared = [*self.prepared, *code.prepared]
        code.add(self)
        replayed = {name for statement in code.run if isinstance(statement, Replay) for name in statement.inputs}
        passed = [name for name in self.inputs("weight") if prepared and name in replayed and name not in prepared]
        return dataclasses.replace(code, prepared=prepared + passed)

    def parts(self) -> list["Draft"]:
        """The drafts that are nested in it."""
        return [statement.part for statement in self.run if isinstance(statement, Call) and statement.part]

    def nested(self, data: Sequence[str], weights: Sequence[str], into: str, config: str) -> Code:
        """This draft as a step of another, which has variables for its weights and expressions for the rest."""
        code = Code(prepared=list(weights))
        if count := len(self.whole().prepared):
            code.prepared = [f"{into.split()[-1]}_prepared{i}" for i in range(count)]
            code.prepare.append(Call("prepare", weights, ", ".join(code.prepared), part=self))
        sizes = [f"{name}={name}" for name in self.region.size_keywords]
        code.run.append(
            Call("run", [*data, *code.prepared, *sizes, *[f"**{config}"] * bool(self.configs)], into, part=self)
        )
        return code

    def varied(self) -> "Draft":
        assert self.variant is not None
        summary, constants = f"{self.summary}, {self.variant.summary}", {**self.constants, **self.variant.constants}
        return dataclasses.replace(self, summary=summary, constants=constants, variant=None)


Rule = Callable[[RuleGraph], Iterator[Draft]]
