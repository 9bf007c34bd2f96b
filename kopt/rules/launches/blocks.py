"""Which of a kernel's constants are block sizes, and how its grid follows them.

The graph holds the grid as numbers, however the launcher came by them, so the relation is read from the kernel. It is
only a guess: the gates judge each config.
"""

import ast
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from kopt.bundle.parsing import parsed
from kopt.graph.launch import OwnLaunch

_LOOP = "loop"
_AXES = ("axis 0", "axis 1", "axis 2")


@dataclass(frozen=True)
class Block:
    """`axis` is that of the grid whose programs each take one block; None for the step of a loop.

    `extent` is the length that it divides up, where the kernel says so.
    """

    name: str
    size: int
    axis: int | None
    extent: int | None
    masked: bool


class Kernel:
    """`fixed` is the product of the widths that cannot change, such as a whole row's."""

    def __init__(self, launch: OwnLaunch) -> None:
        functions = [node for node in parsed(launch.source).body if isinstance(node, ast.FunctionDef)]
        entry = next(node for node in functions if node.name == launch.name)
        self._launch, self._nodes = launch, [node for function in functions for node in ast.walk(function)]
        self.numbers = {name: value for name, value in launch.settings.items() if type(value) is int}
        self._flow = _Flow(functions)
        self.multiplies = any(_calls(node, "dot") for node in self._nodes)
        self.loops = any(isinstance(node, ast.For | ast.While) for node in self._nodes)
        constants = [x.arg for x in entry.args.args if x.annotation and "constexpr" in ast.unparse(x.annotation)]
        widths = {name for node in self._nodes for name in _widths(node)}
        sized = [name for name in constants if name in widths and self.numbers.get(name, 0) > 0]
        self.blocks = [block for name in sized if (block := self._block(name))]
        self.fixed = math.prod(self.numbers[name] for name in set(sized) - {block.name for block in self.blocks})

    def dimensions(self) -> list[list[Block]]:
        """The blocks by dimension of a tile, the grid's first. Loops that follow one another walk the same one."""
        loops = [node for node in self._nodes if isinstance(node, ast.For)]
        depths = {
            _name(loop.iter.args[2]): sum(loop in ast.walk(outer) for outer in loops)
            for loop in loops
            if isinstance(loop.iter, ast.Call) and len(loop.iter.args) > 2
        }
        found: dict[int | str, list[Block]] = defaultdict(list)
        for block in sorted(self.blocks, key=lambda block: block.axis is None):
            found[depths.get(block.name, block.name) if block.axis is None else block.name].append(block)
        return list(found.values())

    def grid(self) -> str:
        """As an expression over the blocks' names."""
        sizes = []
        for axis, rest in enumerate(self._launch.configs[0].grid):
            assert isinstance(rest, int)
            factors, unknown = [], []
            for block in (block for block in self.blocks if block.axis == axis):
                if block.extent and rest % (count := -(-block.extent // block.size)) == 0:
                    factors.append(f"triton.cdiv({block.extent}, {block.name})")
                    rest //= count
                else:
                    unknown.append(block)
            if unknown:  # what the programs covered, which may be rounded up
                covered = rest * math.prod(block.size for block in unknown)
                factors.append(f"triton.cdiv({covered}, {' * '.join(block.name for block in unknown)})")
            sizes.append(" * ".join(factors + [str(rest)] * (not unknown and rest != 1)) or "1")
        return f"({', '.join(sizes)})"

    def _block(self, name: str) -> Block | None:
        steps: set[str] = set()
        for node in self._nodes:
            match node:
                case ast.BinOp(left, ast.Mult(), right) if name in (_name(left), _name(right)):
                    steps |= self._flow.of(node)
                case ast.For(iter=loop) | ast.AugAssign(value=loop) if name in map(_name, ast.walk(loop)):
                    steps.add(_LOOP)
        axes = [axis for axis, label in enumerate(_AXES) if label in steps]
        if not axes and _LOOP not in steps:
            return None
        # A flag such as EVEN_K may have turned the masks off for this very size.
        masked = not any(value is True for value in self._launch.settings.values()) and any(
            (isinstance(node, ast.Compare) and name in self._flow.of(node))
            or (isinstance(node, ast.keyword) and node.arg == "boundary_check")
            for node in self._nodes
        )
        return Block(name, self.numbers[name], axes[0] if axes else None, next(self._extents(name), None), masked)

    def _extents(self, name: str) -> Iterator[int]:
        for node in self._nodes:
            match node:
                case ast.Call(args=[length, ast.Name(found)]) if found == name and _calls(node, "cdiv"):
                    pass
                case ast.BinOp(length, ast.FloorDiv(), ast.Name(found)) if found == name:
                    pass
                case ast.For(iter=ast.Call(args=[_, length, ast.Name(found), *_])) if found == name:
                    pass
                case _:
                    continue
            # With a size of 1, `n + BLOCK - 1` is n.
            if (extent := _evaluate(length, self.numbers | {name: 1})) and extent > 0:
                yield extent


class _Flow:
    """What each variable derives from: axes of the grid, a loop's counter, or the range over a block."""

    def __init__(self, functions: list[ast.FunctionDef]) -> None:
        self._known: dict[str, set[str]] = defaultdict(set)
        parameters = {function.name: function.args.args for function in functions}
        nodes = sorted((node for f in functions for node in ast.walk(f)), key=lambda node: getattr(node, "lineno", 0))
        for node in nodes * 2:  # helpers come before their callers
            match node:
                case ast.Assign([target, *_], value) | ast.AnnAssign(target, _, ast.expr() as value):
                    self._bind(target, self.of(value))
                case ast.For(target):
                    self._bind(target, {_LOOP})
                case ast.Call(ast.Name(name), args) if name in parameters:
                    for parameter, value in zip(parameters[name], args, strict=False):
                        self._known[parameter.arg] |= self.of(value)

    def of(self, expression: ast.AST) -> set[str]:
        found: set[str] = set()
        for node in ast.walk(expression):
            if isinstance(node, ast.Name):
                found |= self._known[node.id]
            elif isinstance(node, ast.Call) and _calls(node, "program_id"):
                axes = (_evaluate(x, {}) for x in (*node.args, *(keyword.value for keyword in node.keywords)))
                found |= {f"axis {axis}" for axis in axes}
            elif _calls(node, "arange"):
                found.update(_widths(node))
        return found

    def _bind(self, target: ast.expr, origins: set[str]) -> None:
        for node in ast.walk(target):
            if isinstance(node, ast.Name):
                self._known[node.id] |= origins


def _name(node: ast.AST) -> str | None:
    return node.id if isinstance(node, ast.Name) else None


def _calls(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func) in (f"tl.{name}", f"triton.{name}")


def _widths(node: ast.AST) -> Iterator[str]:
    """The names that give the shape of the block that a call makes."""
    if isinstance(node, ast.Call) and (_calls(node, "arange") or _calls(node, "make_block_ptr")):
        position, word = (1, "end") if _calls(node, "arange") else (4, "block_shape")
        for shape in (*node.args[position : position + 1], *(x.value for x in node.keywords if x.arg == word)):
            yield from filter(None, map(_name, ast.walk(shape)))


def _evaluate(node: ast.AST, numbers: dict[str, int]) -> int | None:
    match node:
        case ast.Constant(int(value)):
            return value
        case ast.Name(name):
            return numbers.get(name)
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() as op, right):
            a, b = _evaluate(left, numbers), _evaluate(right, numbers)
            if a is not None and b is not None:
                return a * b if isinstance(op, ast.Mult) else a + b if isinstance(op, ast.Add) else a - b
    return None
