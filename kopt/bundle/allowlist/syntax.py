"""A replacement's source as a tree of bounded size, with each name tied to the scope that binds it."""

import ast
import re
from collections.abc import Iterator

from kopt.bundle.container import MAX_SOURCE_BYTES
from kopt.bundle.parsing import parsed
from kopt.errors import ReplacementError

MAX_DEPTH = 200

Function = ast.FunctionDef | ast.Lambda
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp

# Controls, bidirectional marks and odd line ends: with them, a reader or Triton could see other code than we checked.
_HIDDEN = re.compile(
    "[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufeff]|\r(?!\n)",
)
_CODING = re.compile(r"[ \t]*#.*?coding[:=][ \t]*([-\w.]+)")


class RefusedLine(ReplacementError):
    """The allow-list refuses a line of the source, for the reason in `found`."""

    line: int
    found: str


def refusal(where: ast.AST | int, found: str, remedy: str) -> RefusedLine:
    line = where if isinstance(where, int) else vars(where).get("lineno", 1)
    error = RefusedLine(f"Line {line}: {found}. {remedy}")
    error.line, error.found = line, found
    return error


def parse(source: str) -> ast.Module:
    size = len(source.encode(errors="replace"))
    if size > MAX_SOURCE_BYTES:
        raise ReplacementError(f"The source has {size} bytes, and the limit is {MAX_SOURCE_BYTES}. Make it shorter.")
    if found := _HIDDEN.search(source):
        name = {"\ufeff": "a byte-order mark", "\0": "a NUL byte"}.get(found[0], f"the character {found[0]!a}")
        line = source.count("\n", 0, found.start()) + 1
        raise refusal(line, f"the source holds {name}", "Save it as plain UTF-8 text without it.")
    for line, text in enumerate(source.split("\n", 2)[:2], 1):
        if (found := _CODING.match(text)) and found[1].lower() not in ("utf-8", "utf8"):
            raise refusal(line, f"the comment declares the encoding {found[1]}", "Sources are UTF-8. Remove it.")
    try:
        tree = parsed(source, "<replacement>", feature_version=(3, 11))
        if _too_deep(tree):
            raise RecursionError
        # Only the compiler finds the likes of a repeated parameter. Nothing is run.
        compile(tree, "<replacement>", "exec", dont_inherit=True)
    except SyntaxError as error:
        raise refusal(error.lineno or 1, f"not valid Python 3.11 ({error.msg})", "Correct the syntax.") from None
    except (RecursionError, MemoryError):
        raise ReplacementError(f"The source nests over {MAX_DEPTH} levels deep. Split its long expressions.") from None
    return tree


def _too_deep(tree: ast.AST) -> bool:
    level = [tree]
    for _ in range(MAX_DEPTH):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    return bool(level)


def parameters(function: Function) -> list[ast.arg]:
    args = function.args
    return [*args.posonlyargs, *args.args, *args.kwonlyargs, *filter(None, (args.vararg, args.kwarg))]


def body(function: Function) -> list[ast.AST]:
    return [function.body] if isinstance(function, ast.Lambda) else list(function.body)


class Scopes:
    """Which function, comprehension or module each node runs in, and which one each name belongs to."""

    def __init__(self, tree: ast.Module) -> None:
        self.tree = tree
        self.nodes: list[ast.AST] = []
        self.parent: dict[ast.AST, ast.AST] = {}
        self.scope: dict[ast.AST, ast.AST] = {}
        self.functions: dict[tuple[ast.AST, str], ast.FunctionDef] = {}
        self._bound: set[tuple[ast.AST, str]] = set()
        self._visit(tree, tree, {})

    def variable(self, name: ast.Name) -> tuple[ast.AST, str]:
        """The name with its owner, which is the module for a builtin too."""
        scope = self.scope[name]
        while scope is not self.tree and (scope, name.id) not in self._bound:
            scope = self.scope[scope]
        return scope, name.id

    def is_global(self, name: ast.Name) -> bool:
        return self.variable(name)[0] is self.tree

    def enclosing(self, node: ast.AST) -> ast.AST:
        """The function whose call runs this node; the module if loading does."""
        scope = self.scope[node]
        while isinstance(scope, Comprehension):
            scope = self.scope[scope]
        return scope

    def callee(self, call: ast.Call) -> ast.FunctionDef | None:
        """The source's own function, if the call names one."""
        return self.functions.get(self.variable(call.func)) if isinstance(call.func, ast.Name) else None

    def _visit(self, node: ast.AST, scope: ast.AST, moved: dict[ast.AST, ast.AST]) -> None:
        self.nodes.append(node)
        self.scope[node] = scope
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            self._bound.add((scope, node.id))
        if isinstance(node, ast.FunctionDef):
            self._bound.add((scope, node.name))
            self.functions[scope, node.name] = node
        if isinstance(node, Function):
            self._bound.update((node, parameter.arg) for parameter in parameters(node))
        moved.update(_other_scopes(node, scope))
        for child in ast.iter_child_nodes(node):
            self.parent[child] = node
            self._visit(child, moved.get(child, scope), moved)


def _other_scopes(node: ast.AST, scope: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Defaults, decorators, annotations and a comprehension's first iterable run in the scope outside."""
    if isinstance(node, Function):
        yield from ((child, node) for child in body(node))
    elif isinstance(node, Comprehension):
        yield from ((child, node) for child in ast.iter_child_nodes(node))
        yield node.generators[0].iter, scope
