"""Reading the hand-written kernel files, which `render` copies into a replacement a definition at a time."""

import ast
import functools
import importlib.util
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct

from kopt.bundle.allowlist.syntax import Scopes
from kopt.bundle.parsing import parsed
from kopt.rules.kernels import hooks

_PACKAGE = "kopt.rules."
SPATIAL = "spatial"
HOOK_NAMES = frozenset(hooks.__annotations__) - {SPATIAL}


class Slot(Struct, frozen=True):
    """Where a definition holds a module-level name, `NAME_args` with its comma, or `spatial` with its colon."""

    name: str
    text: str


class Definition(Struct, frozen=True):
    """A function or a constant, as its text with the slots picked out."""

    name: str
    jit: bool
    pieces: tuple[str | Slot, ...]

    @property
    def uses(self) -> set[str]:
        return {piece.name for piece in self.pieces if isinstance(piece, Slot)}

    def text(self, filled: Mapping[str, str]) -> str:
        return "".join(x if isinstance(x, str) else filled.get(x.name, x.text) for x in self.pieces)


class KernelFile(Struct, frozen=True):
    """`header` is its docstring as a comment. `needs` are the kernel files that it imports, and `imports` all else."""

    header: str
    imports: tuple[str, ...]
    needs: tuple[str, ...]
    definitions: tuple[Definition, ...]


def with_needs(names: Iterable[str]) -> list[KernelFile]:
    """These files, each after those that it imports."""
    return list(dict.fromkeys(file for name in names for file in (*with_needs(read(name).needs), read(name))))


@functools.cache
def read(name: str) -> KernelFile:
    """By its module's name under kopt.rules. It opens with a docstring and its imports, and is never imported."""
    spec: Any = importlib.util.find_spec(_PACKAGE + name)
    if spec is None:
        raise ModuleNotFoundError(f"there is no kernel file {_PACKAGE}{name}")
    text = spec.loader.get_source(spec.name)
    tree, lines = parsed(text), text.encode().splitlines(keepends=True)
    imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    own = {x: str(x.module) for x in imports if isinstance(x, ast.ImportFrom) and str(x.module).startswith(_PACKAGE)}
    scopes, rest = Scopes(tree), tree.body[tree.body.index(imports[-1]) if imports else 0 :]
    return KernelFile(
        "\n".join(f"# {line}".rstrip() for line in (ast.get_docstring(tree) or "").splitlines()),
        tuple(ast.unparse(node) for node in imports if node not in own),
        tuple(module.removeprefix(_PACKAGE) for module in own.values() if module != hooks.__name__),
        tuple(_definition(node, scopes, lines, before.end_lineno) for before, node in itertools.pairwise(rest)),
    )


def _definition(node: Any, scopes: Scopes, lines: list[bytes], first: int) -> Definition:
    """It takes the lines from `first` on, and so any comment above it."""
    is_function = isinstance(node, ast.FunctionDef)
    name, jit = (node.name, bool(node.decorator_list)) if is_function else (node.targets[0].id, False)
    places = [(node.lineno, node.col_offset + len("def "), name)] if is_function else []
    for x in ast.walk(node):
        if isinstance(x, ast.Name | ast.arg):
            word = x.id if isinstance(x, ast.Name) else x.arg
            if (jit and word.endswith("_args")) or (isinstance(x, ast.Name) and scopes.is_global(x)):
                places.append((x.lineno, x.col_offset, word))
    own = lines[first : node.end_lineno]
    starts = list(itertools.accumulate(map(len, own), initial=0))
    text, done = b"".join(own).rstrip(), starts[next(i for i, line in enumerate(own) if line.strip())]
    pieces: list[str | Slot] = []
    for line, column, word in sorted(places):
        start = starts[line - 1 - first] + column
        end = start + len(word)
        if jit and word.endswith("_args"):  # there may be no operands, and then no comma is wanted
            end += len(", ") if text.startswith(b", ", end) else len(",")
        elif word == SPATIAL:  # which may leave no annotation at all
            start -= len(": ")
        pieces += [text[done:start].decode(), Slot(word, text[start:end].decode())]
        done = end
    return Definition(name, jit, (*pieces, text[done:].decode()))
