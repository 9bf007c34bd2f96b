"""What a replacement's source may hold: kernels, plain Python on shapes, and ATen ops.

This is a filter, not a sandbox: a Triton kernel can address any memory in its process. It is part of the format, so a
source that passes now must pass in every later release.
"""

import ast
import functools
from collections import defaultdict

from kopt.bundle.allowlist import vocabulary
from kopt.bundle.allowlist.module_state import check_state
from kopt.bundle.allowlist.operators import OVERLOADS
from kopt.bundle.allowlist.syntax import Comprehension, Function, Scopes, parse, refusal
from kopt.bundle.allowlist.vocabulary import MODULES
from kopt.errors import ReplacementError

# fmt: off
_SYNTAX = (
    ast.Module, ast.FunctionDef, ast.Import, ast.ImportFrom, ast.Return, ast.Assign, ast.AugAssign, ast.AnnAssign,
    ast.Delete, ast.For, ast.While, ast.If, ast.Assert, ast.Raise, ast.Expr, ast.Pass, ast.Break, ast.Continue,
    ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare, ast.IfExp, ast.Lambda, ast.Call, ast.Dict, ast.Set, ast.List,
    ast.Tuple, ast.JoinedStr, ast.FormattedValue, ast.Constant, ast.Attribute, ast.Subscript, ast.Slice, ast.Starred,
    ast.Name, Comprehension, ast.comprehension, ast.arguments, ast.arg, ast.keyword, ast.alias, ast.expr_context,
    ast.boolop, ast.operator, ast.unaryop, ast.cmpop,
)
# fmt: on
_KEYWORDS = {
    "ClassDef": "class",
    "AsyncFunctionDef": "async",
    "NamedExpr": ":=",
    "TryStar": "try",
    "YieldFrom": "yield",
}
_IMPORTS = "Import only from torch, torch.nn.functional, triton, triton.language and math, or TensorDescriptor."
_LISTED = "Use ATen ops, triton.language and plain Python; docs/bundle-format.md says what is allowed."
_AT_LOAD = "Module level holds imports, functions and constants. Do the work in `prepare` or `run`."


@functools.lru_cache(maxsize=64)  # a build loads one source for each config, gate and block
def check_source(source: str) -> None:
    """Raises ReplacementError, with the line, unless the source is within the allow-list. Runs none of it."""
    scopes = Scopes(parse(source))
    for node in scopes.nodes:
        if not isinstance(node, _SYNTAX):
            kind = type(node).__name__
            raise refusal(node, f"`{_KEYWORDS.get(kind, kind.lower())}` is not allowed", "Use plain functions.")
    checker = _Checker(scopes)
    for statement in scopes.tree.body:
        checker.declare(statement)
    # By where each ends, so that `torch.cuda.synchronize` is refused for `torch.cuda`.
    placed = (node for node in scopes.nodes if isinstance(node, ast.expr | ast.stmt | ast.arg | ast.alias))
    for node in sorted(placed, key=lambda node: (node.end_lineno, node.end_col_offset)):
        checker.check(node)
    checker.check_loading()
    check_state(scopes)
    checker.check_entry_points()


def _not_listed(node: ast.AST, what: str, name: str) -> ReplacementError:
    return refusal(node, f"`{what}` is not allowed", vocabulary.REMEDIES.get(name, _LISTED))


def _is_member(path: str) -> bool:
    module, _, name = path.rpartition(".")
    return name in MODULES.get(module, ())


class _Checker:
    def __init__(self, scopes: Scopes) -> None:
        self.scopes = scopes
        self.imported: dict[str, str] = {}
        self.defined: set[str] = set()
        self.aliases: set[ast.AST] = set()

    def declare(self, statement: ast.stmt) -> None:
        """Records what one module-level statement binds."""
        match statement:
            case ast.Import(names):
                for alias in names:
                    if alias.name not in MODULES:
                        raise refusal(statement, f"`import {alias.name}` is not allowed", _IMPORTS)
                    root = alias.name.split(".")[0]
                    self._bind(statement, alias.asname or root, alias.name if alias.asname else root)
            case ast.ImportFrom(module, names, level):
                origin = "." * level + (module or "")
                for alias in names:
                    path = f"{origin}.{alias.name}"
                    if path not in MODULES and not _is_member(path):
                        raise refusal(statement, f"`from {origin} import {alias.name}` is not allowed", _IMPORTS)
                    self._bind(statement, alias.asname or alias.name, path)
            case ast.FunctionDef(name):
                self._bind(statement, name)
            case ast.Assign([ast.Name(name) as target], value) if self._path(value) in MODULES:
                # `aten = torch.ops.aten` is an import by another spelling.
                self.aliases |= {target, value}
                self._bind(statement, name, self._path(value))
            case ast.Assign() | ast.AnnAssign(value=ast.expr()):
                for side in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
                    for item in side.elts if isinstance(side, ast.Tuple) else [side]:
                        if not isinstance(item, ast.Name):
                            raise refusal(statement, "a module-level assignment must be to plain names", _AT_LOAD)
                        self._bind(statement, item.id)
            case ast.Expr(ast.Constant(str())):
                pass
            case _:
                raise refusal(statement, "this statement is not allowed at module level", _AT_LOAD)

    def check(self, node: ast.AST) -> None:
        match node:
            case ast.Import() | ast.ImportFrom() if self.scopes.parent[node] is not self.scopes.tree:
                raise refusal(node, "an import inside a function is not allowed", "Move it to module level.")
            case ast.Name(name) | ast.arg(name) | ast.FunctionDef(name) | ast.alias(asname=str(name)) if (
                name.startswith("__")
            ):
                raise refusal(node, f"the name `{name}` is not allowed", "Use a name without two leading underscores.")
            case ast.Name():
                self._check_name(node)
            case ast.Attribute():
                self._check_attribute(node)
            case ast.FunctionDef(decorator_list=decorators):
                for decorator in decorators:
                    path = self._path(decorator.func if isinstance(decorator, ast.Call) else decorator)
                    if path not in vocabulary.DECORATORS or self.scopes.parent[node] is not self.scopes.tree:
                        remedy = "Use only triton.jit, triton.autotune and triton.heuristics, at module level."
                        raise refusal(decorator, "this decorator is not allowed", remedy)

    def check_loading(self) -> None:
        """What runs at load, and the functions that it calls, can make no tensor and no closure to keep state in."""
        scopes = self.scopes
        inside: dict[ast.AST, list[ast.Call | Function]] = defaultdict(list)
        for node in scopes.nodes:
            if isinstance(node, ast.Call | Function):
                inside[scopes.enclosing(node)].append(node)
        todo: list[ast.AST] = [scopes.tree]
        while todo:
            scope = todo.pop()
            for node in inside.pop(scope, ()):
                if not isinstance(node, ast.Call):
                    if scope is not scopes.tree:
                        raise refusal(node, "a function that runs at load cannot make another", _AT_LOAD)
                elif function := scopes.callee(node):
                    todo.append(function)
                elif not self._callable_at_load(node.func):
                    raise refusal(node, f"`{ast.unparse(node.func)[:60]}` cannot be called at load", _AT_LOAD)

    def check_entry_points(self) -> None:
        for name in ("run", "prepare") if "prepare" in self.defined else ("run",):
            function = self.scopes.functions.get((self.scopes.tree, name))
            if function is None or function.decorator_list:
                remedy = f"Define `def {name}(...)` at module level, with no decorator."
                raise refusal(function or 1, f"the source has no plain function `{name}`", remedy)

    def _bind(self, statement: ast.stmt, name: str, path: str | None = None) -> None:
        if name in vocabulary.REFUSED_BUILTINS:
            raise refusal(statement, f"the module-level name `{name}` hides a builtin", "Rename it.")
        if name in self.defined and (path is None or self.imported.get(name) != path):
            raise refusal(statement, f"`{name}` is bound twice at module level", "Give each thing its own name.")
        self.defined.add(name)
        if path:
            self.imported[name] = path

    def _path(self, node: ast.AST) -> str:
        """`triton.language.exp` for `tl.exp`; empty unless the node is a module or one step into a module."""
        if isinstance(node, ast.Name) and self.scopes.is_global(node):
            return self.imported.get(node.id, "")
        if isinstance(node, ast.Attribute) and (module := self._path(node.value)) in MODULES:
            return f"{module}.{node.attr}"
        return ""

    def _is_builtin(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and self.scopes.is_global(node) and node.id not in self.defined

    def _check_name(self, node: ast.Name) -> None:
        if self._is_builtin(node) and node.id not in vocabulary.BUILTINS:
            if node.id in vocabulary.REFUSED_BUILTINS:
                raise _not_listed(node, node.id, node.id)
            raise refusal(node, f"`{node.id}` is neither defined nor an allowed builtin", "Define or import it.")
        self._check_use(node)

    def _check_attribute(self, node: ast.Attribute) -> None:
        owner = node.value
        if not isinstance(node.ctx, ast.Load):
            raise refusal(node, f"changing the attribute `.{node.attr}` is not allowed", "Use a local variable.")
        if path := self._path(node):
            if path not in MODULES and not _is_member(path):
                raise _not_listed(node, path, node.attr)
            self._check_use(node)
        elif self._path(owner).startswith("torch.ops.aten."):
            if node.attr not in OVERLOADS:
                raise refusal(node, f"`.{node.attr}` is not an overload", "Name one, such as `.default`.")
        elif isinstance(owner, ast.Name) and (
            self._is_builtin(owner) or self.scopes.variable(owner) in self.scopes.functions
        ):
            raise refusal(node, f"`{owner.id}.{node.attr}` is not allowed", f"Only call or launch `{owner.id}`.")
        elif node.attr not in vocabulary.ATTRIBUTES:
            raise _not_listed(node, f".{node.attr}", node.attr)

    def _check_use(self, node: ast.Name | ast.Attribute) -> None:
        """A module in a variable, or a kernel made on the fly, would escape the checks by name."""
        path, parent = self._path(node), self.scopes.parent[node]
        if path in MODULES and not isinstance(parent, ast.Attribute) and node not in self.aliases:
            raise refusal(node, f"the module `{path}` is used as a value", "Name its member where you need it.")
        if path in vocabulary.DECORATORS:
            use = parent if isinstance(parent, ast.Call) and parent.func is node else node
            function = self.scopes.parent[use]
            if not isinstance(function, ast.FunctionDef) or use not in function.decorator_list:
                raise refusal(node, f"`{path}` is allowed only as a decorator", "Put it above a `def`.")

    def _callable_at_load(self, func: ast.expr) -> bool:
        if path := self._path(func):
            return path in vocabulary.CALLABLE_AT_LOAD or path.startswith("math.")
        if isinstance(func, ast.Attribute):
            return func.attr in vocabulary.PLAIN_METHODS and not self._path(func.value)
        return isinstance(func, ast.Name) and self._is_builtin(func) and func.id not in ("map", "filter")
