"""A live kernel or launcher as a module of its own, with all that it refers to.

Fingerprints cover this text, so it must not change. It has no comments, docstrings or paths, and one spelling for
each of Triton's names.
"""

import ast
import inspect
import math
import textwrap
import types
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime.jit import JITFunction

from kopt.bundle.allowlist.syntax import RefusedLine
from kopt.bundle.parsing import parsed
from kopt.errors import ReplacementError

_HEAD = """import math
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice"""
_HOMES = (("tl", tl), ("tl.math", tl.math), ("libdevice", libdevice), ("libdevice", cuda_libdevice))
_HOMES += (("triton", triton), ("math", math), ("torch", torch))  # type: ignore[assignment]
_RESERVED = ("run", "prepare", "CONFIGS", "CALL", *(name for name, _ in _HOMES))
_UNKNOWN = "__unknown__"  # which the allow-list refuses


@dataclass(frozen=True)
class Extracted:
    """`lifted` holds the module-level integers that have become parameters of the kernel, so that they can be tuned."""

    name: str
    source: str
    lifted: dict[str, int]


def kernel_source(kernel: JITFunction) -> Extracted:
    module = _Module()
    name = module.define(kernel, kernel.__name__, lift=True)
    return Extracted(name, module.text(), module.lifted)


def launcher_source(function: types.FunctionType) -> str:
    """The function is called `run` in it."""
    module = _Module()
    module.parts.append(module.function(function, "run"))
    return module.text()


def refused_line(source: str, error: ReplacementError) -> str:
    """The allow-list's refusal with the line's text, since its number is in a source that the user has never seen."""
    if not isinstance(error, RefusedLine):
        return str(error).rstrip(".")
    line = source.splitlines()[error.line - 1].strip()[:200]
    if _UNKNOWN in line:
        return f"it uses `{line.partition(' ')[0]}`, which is no constant, no @triton.jit function and not Triton's"
    return f"in `{line}`, {error.found}"


def spelling(value: Any) -> str | None:
    """A constant as an expression."""
    if isinstance(value, tl.constexpr):
        return (inner := spelling(value.value)) and f"tl.constexpr({inner})"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, tuple) and None not in (items := list(map(spelling, value))):
        return f"({''.join(f'{item}, ' for item in items)})"
    if type(value) is tl.dtype:
        return next((f"tl.{name}" for name in dir(tl) if type(x := getattr(tl, name)) is tl.dtype and x == value), None)
    return repr(value) if value is None or type(value) in (bool, int, float, str, torch.dtype) else None


class _Module:
    def __init__(self) -> None:
        self.parts: list[str] = []
        self.lifted: dict[str, int] = {}
        self._defined: dict[str, Any] = {}
        self._locals: set[str] = set()

    def text(self) -> str:
        return "\n\n\n".join([_HEAD, *self.parts]) + "\n"

    def define(self, value: Any, name: str, lift: bool = False) -> str:
        """Adds a helper or a constant once, and returns the name that it has here."""
        while self._defined.get(name, value) is not value or name in _RESERVED or name in self._locals:
            name += "_"
        if name not in self._defined:
            self._defined[name] = value
            if isinstance(value, JITFunction):
                self.parts.append("@triton.jit\n" + self.function(value.fn, name, value.src, lift))
            else:
                unknown = f"{_UNKNOWN}({type(value).__name__!r})"
                self.parts.append(f"{name} = {spelling(value) or unknown}")
        return name

    def function(self, fn: Any, name: str, jitted: str = "", lift: bool = False) -> str:
        tree = parsed(textwrap.dedent(jitted or inspect.getsource(fn))).body[0]
        assert isinstance(tree, ast.FunctionDef)
        tree.name, tree.decorator_list, tree.returns = name, [], None
        if ast.get_docstring(tree) is not None:
            tree.body = tree.body[1:] or [ast.Pass()]
        for parameter in () if jitted else (*tree.args.args, *tree.args.kwonlyargs):
            parameter.annotation = None
        own = {*fn.__code__.co_varnames, *fn.__code__.co_cellvars}
        own |= {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        cells = zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)
        scope = {key: x for key, x in fn.__globals__.items() if key not in own} | {k: c.cell_contents for k, c in cells}
        if lift and not tree.args.defaults:
            self._lift(tree, scope)
        outer, self._locals = self._locals, own | set(self.lifted if lift else ())
        text = ast.unparse(_Resolver(self, scope, bool(jitted)).visit(tree))
        self._locals = outer
        return text

    def _lift(self, tree: ast.FunctionDef, scope: dict[str, Any]) -> None:
        for name in sorted({node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}):
            if isinstance(value := scope.get(name), tl.constexpr) and type(value.value) is int:
                self.lifted[name] = scope.pop(name).value
                tree.args.args.append(ast.arg(name, ast.Name("tl.constexpr")))


class _Resolver(ast.NodeTransformer):
    """Rewrites each reference that leaves a function."""

    def __init__(self, module: _Module, scope: dict[str, Any], jitted: bool) -> None:
        self._module, self._scope, self._jitted = module, scope, jitted

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._refer(self._scope[node.id], node.id) if node.id in self._scope else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        owner = self._as_module(node.value)
        if owner is None or not hasattr(owner, node.attr):
            return self.generic_visit(node)
        return self._refer(getattr(owner, node.attr), node.attr)

    def _as_module(self, node: ast.expr) -> types.ModuleType | None:
        found = self._scope.get(node.id) if isinstance(node, ast.Name) else None
        if isinstance(node, ast.Attribute) and (owner := self._as_module(node.value)):
            found = getattr(owner, node.attr, None)
        return found if isinstance(found, types.ModuleType) else None

    def _refer(self, value: Any, name: str) -> ast.expr:
        for home, module in _HOMES:
            for member in (name, getattr(value, "__name__", name)):
                if value is not None and vars(module).get(member) is value:
                    return ast.Name(f"{home}.{member}")
        plain = value.value if isinstance(value, tl.constexpr) and not self._jitted else value
        if not isinstance(plain, tl.constexpr) and (text := spelling(plain)):
            return parsed(text, mode="eval").body
        return ast.Name(self._module.define(value, name))
