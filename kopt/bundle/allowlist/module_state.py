"""Finds changes to module-level containers, through which one call could affect the next.

A value's `levels` is a bit mask. Bit 0 is set if it may be a module-level list, dict or set, bit 1 if one of its items
may be, and so on. The mask follows assignments, loops, arguments and returns, whatever their order.
"""

import ast
import functools
import operator
from collections import defaultdict
from collections.abc import Iterable

from kopt.bundle.allowlist.syntax import Comprehension, Function, Scopes, parameters, refusal
from kopt.bundle.allowlist.vocabulary import MUTATORS

_ANY = 0xFF
_ROUNDS = 8
_MUTABLE = ast.List | ast.Dict | ast.Set | ast.ListComp | ast.DictComp | ast.SetComp
_CONSTRUCTORS = ("list", "dict", "set", "sorted")
_ITERATORS = ("enumerate", "filter", "map", "reversed", "zip")
_REMEDY = "A replacement keeps no state between calls. Change a copy, made with `list(...)` or `dict(...)`."


def check_state(scopes: Scopes) -> None:
    flow = _Flow(scopes)
    for node in scopes.nodes:
        if isinstance(node, ast.Attribute) and node.attr in MUTATORS:
            changed: ast.expr = node.value
        elif isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
            changed = node.value
        elif isinstance(node, ast.AugAssign):
            changed = node.target
        else:
            _check_kept(node, flow)
            continue
        if flow.levels(changed) & 1:
            raise refusal(node, f"this changes module-level state through `{ast.unparse(changed)[:60]}`", _REMEDY)


def _check_kept(node: ast.AST, flow: "_Flow") -> None:
    if isinstance(node, Function):
        for default in filter(None, (*node.args.defaults, *node.args.kw_defaults)):
            if isinstance(default, _MUTABLE) or flow.levels(default):
                raise refusal(default, "a mutable default keeps state between calls", "Use a tuple or None.")
    elif isinstance(node, ast.Assign | ast.AnnAssign) and flow.at_load(node):
        lazy = isinstance(node.value, ast.GeneratorExp) or _builtin(node.value) in _ITERATORS
        if lazy:
            raise refusal(node, "a module-level iterator keeps state between calls", "Wrap it in `tuple(...)`.")


def _builtin(node: ast.AST | None) -> str:
    return node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else ""


def _is_config(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] == "Config"


class _Flow:
    def __init__(self, scopes: Scopes) -> None:
        self.scopes = scopes
        self.variables: dict[tuple[ast.AST, str], int] = defaultdict(int)
        self.builders = {
            scopes.enclosing(node)
            for node in scopes.nodes
            if isinstance(node, _MUTABLE) or _builtin(node) in _CONSTRUCTORS
        }
        kinds = (ast.Assign, ast.AnnAssign, ast.For, ast.comprehension, ast.Return, ast.Call)
        steps = [node for node in scopes.nodes if isinstance(node, kinds)]
        for _ in range(_ROUNDS):
            before = sum(self.variables.values())
            for node in steps:
                self._step(node)
            if sum(self.variables.values()) == before:
                break

    def at_load(self, node: ast.AST) -> bool:
        return self.scopes.enclosing(node) is self.scopes.tree

    def levels(self, node: ast.AST) -> int:
        match node:
            case ast.Name():
                return self.variables[self.scopes.variable(node)]
            case ast.Subscript(value, ast.Slice()):
                return self.levels(value) & ~1 | self.at_load(node) & self.levels(value)
            case ast.Subscript(value) | ast.Starred(value):
                return self.levels(value) >> 1
            case ast.Attribute(value, "kwargs"):
                return self.levels(value)
            case ast.IfExp(_, first, second):
                return self._union((first, second))
            case ast.BoolOp(_, values):
                return self._union(values)
            case ast.BinOp(left, _, right):
                return self._union((left, right)) & (_ANY if self.at_load(node) else ~1)
            case ast.Call():
                return self._result(node)
            case ast.List(items) | ast.Set(items) | ast.Tuple(items):
                inner = self._union(items)
            case ast.Dict(keys, values):
                inner = _either(self.levels(value) >> (key is None) for key, value in zip(keys, values, strict=True))
            case _ if isinstance(node, Comprehension):
                inner = self.levels(node.value if isinstance(node, ast.DictComp) else node.elt)
            case _:
                return 0
        return inner << 1 & _ANY | (isinstance(node, _MUTABLE) and self.at_load(node))

    def _result(self, call: ast.Call) -> int:
        if function := self.scopes.callee(call):
            return _ANY if self.at_load(call) and function in self.builders else self.variables[function, "return"]
        if self.at_load(call) and _is_config(call):
            return 1
        name, arguments = _builtin(call), list(call.args)
        if isinstance(call.func, ast.Attribute) and call.func.attr in ("get", "copy", "values", "items"):
            name, arguments = call.func.attr, [call.func.value]
        if name in ("get", "min", "max"):
            return self._union(arguments) >> 1
        if name in ("items", "zip", "enumerate"):
            return (self._union(arguments) & ~1) << 1 & _ANY
        if name in (*_CONSTRUCTORS, "copy", "filter", "reversed", "tuple", "values"):
            items = self._union(arguments) & ~1 | self._union(keyword.value for keyword in call.keywords) << 1 & _ANY
            return items | (name in (*_CONSTRUCTORS, "copy") and self.at_load(call))
        return 0

    def _union(self, nodes: Iterable[ast.AST]) -> int:
        return _either(map(self.levels, nodes))

    def _step(self, node: ast.AST) -> None:
        match node:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
                for target, value in zip(targets, values, strict=True):
                    self._bind(target, self.levels(value))
            case ast.Assign(targets, value):
                for target in targets:
                    self._bind(target, self.levels(value))
            case ast.AnnAssign(name, _, ast.expr() as value):
                self._bind(name, self.levels(value))
            case ast.For(target, value) | ast.comprehension(target, value):
                self._bind(target, self.levels(value) >> 1)
            case ast.Return(ast.expr() as value):
                self.variables[self.scopes.enclosing(node), "return"] |= self.levels(value)
            case ast.Call(_, args, keywords) if function := self.scopes.callee(node):
                given = zip((parameter.arg for parameter in parameters(function)), args, strict=False)
                for parameter, value in (*given, *((keyword.arg, keyword.value) for keyword in keywords)):
                    if parameter:
                        self.variables[function, parameter] |= self.levels(value)

    def _bind(self, target: ast.AST, levels: int) -> None:
        if isinstance(target, ast.Name):
            self.variables[self.scopes.variable(target)] |= levels
        elif isinstance(target, ast.Tuple | ast.List):
            for item in target.elts:
                self._bind(item, levels >> 1)


def _either(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)
