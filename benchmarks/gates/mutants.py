"""Mutants of the built-in rules' kernels: one small change each, on a line that the problem really runs."""

import ast
import contextlib
import copy
import random
import sys
import types
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

from msgspec import structs

from kopt.bundle.schema import Environment
from kopt.graph.regions import Cutter
from kopt.graph.replacement import FILE_PREFIX
from kopt.rules import Proposal, propose
from kopt.rules.reductions import extreme, fused, scan

# The rule that is mutated on each problem.
SUBJECTS = {
    "linear": "split_matmul",
    "group_norm": "norm",
    "cumsum": "scan",
    "column_max": "extreme",
    "average_pool": "pool",
    "depthwise": "depthwise_conv",
    "convolution": "gemm_conv",
    "attention": "flash_attention",
    "half_layer": "fused_matmul",
    "thin_layer": "thin_matmul",
}
MASK, INDEX, CONSTANT, NARROW = "Dropped mask", "Index off by one", "Changed constant", "Narrower accumulator"
OPERATORS = (MASK, INDEX, CONSTANT, NARROW)

_H100 = Environment("cuda", "H100", "sm_90", "", "", {"matmul": "ieee", "conv": "ieee"})
_THRESHOLDS = {fused: "LEAST_ELEMENTS", scan: "LEAST_PROGRAMS", extreme: "LEAST_COLUMNS"}
_SUMS = ("tl.sum", "tl.dot", "tl.cumsum", "tl.fma")
_NEIGHBOURS: dict[type, type[ast.cmpop]] = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}


@dataclass(frozen=True)
class Mutant:
    operator: str
    name: str
    source: str


def proposal_of(rule: str, cutter: Cutter) -> Proposal:
    """What the rule writes for an H100, at sizes that it would decline and the interpreter can get through."""
    # For a CPU, the convolution rules write the same kernels and set no least size.
    environment = structs.replace(_H100, device="cpu") if rule.endswith("_conv") else _H100
    with contextlib.ExitStack() as stack:
        for module, name in _THRESHOLDS.items():
            stack.enter_context(mock.patch.object(module, name, 1))
        found = [proposal for proposal in propose(cutter.graph, environment) if proposal.rule == rule]
    if not found:
        raise LookupError(f"{rule} declines its problem. Change the problem in benchmarks/gates/problems.py.")
    return found[0]


def lines_run(run: Callable[[], object]) -> set[int]:
    """The lines of a replacement that `run` takes through the interpreter."""
    lines = set()

    def follow(frame: types.FrameType, event: str, value: object) -> Any:
        if not frame.f_code.co_filename.startswith(FILE_PREFIX):
            return None
        lines.add(frame.f_lineno)
        return follow

    earlier = sys.gettrace()
    sys.settrace(follow)
    try:
        run()
    finally:
        sys.settrace(earlier)
    return lines


def mutants(source: str, lines: Collection[int]) -> list[Mutant]:
    found = {}
    kernels = (node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef) and node.decorator_list)
    for kernel in kernels:
        nodes = (node for statement in kernel.body for node in ast.walk(statement))
        for node in (node for node in nodes if isinstance(node, ast.expr | ast.stmt) and node.lineno in lines):
            for operator, old, new in _changes(node):
                name = f"{kernel.name}, line {old.lineno}:{old.col_offset}: {ast.unparse(old)} -> {new}"
                found[name] = Mutant(operator, name, _replaced(source, old, new))
    return list(found.values())


def sample(found: list[Mutant], each: int) -> list[Mutant]:
    """Up to `each` of each operator. A larger sample holds a smaller one."""
    shuffled = random.Random(0).sample(found, len(found))
    return [x for operator in OPERATORS for x in [x for x in shuffled if x.operator == operator][:each]]


def _changes(node: ast.AST) -> Iterator[tuple[str, ast.expr | ast.stmt, str]]:
    """An operator, the node that it replaces, and the new text."""
    match node:
        case ast.Call(func, args, keywords) if (name := ast.unparse(func)) in ("tl.load", "tl.store"):
            bare = copy.copy(node)
            bare.args = args[: 1 if name == "tl.load" else 2]
            bare.keywords = [keyword for keyword in keywords if keyword.arg not in ("mask", "other")]
            if ast.unparse(bare) != ast.unparse(node):
                yield MASK, node, ast.unparse(bare)
            yield INDEX, args[0], f"({ast.unparse(args[0])}) + 1"
        case ast.Call(func, [_, kept, _]) if ast.unparse(func) == "tl.where":
            yield MASK, node, f"({ast.unparse(kept)})"
        case ast.Call(func) if ast.unparse(func) in _SUMS:
            yield NARROW, node, _narrowed(node)
        case ast.AugAssign(ast.Name("total") as target, op, value):
            yield NARROW, node, f"total = {_narrowed(ast.BinOp(target, op, value))}"
        case ast.Compare(left, [comparison], right) if type(comparison) in _NEIGHBOURS:
            yield INDEX, node, ast.unparse(ast.Compare(left, [_NEIGHBOURS[type(comparison)]()], right))
        case ast.Constant(float(number)):
            yield CONSTANT, node, repr(number * 1.001 or 1.0)
        case ast.BinOp(_, _, ast.Constant(int(number)) as operand):
            yield CONSTANT, operand, repr(number + 1)


def _narrowed(value: ast.expr) -> str:
    return f"({ast.unparse(value)}).to(tl.float16).to(tl.float32)"


def _replaced(source: str, node: ast.expr | ast.stmt, text: str) -> str:
    assert node.end_lineno is not None
    lines = source.encode().splitlines(keepends=True)
    before = [*lines[: node.lineno - 1], lines[node.lineno - 1][: node.col_offset]]
    after = [lines[node.end_lineno - 1][node.end_col_offset :], *lines[node.end_lineno :]]
    return b"".join([*before, text.encode(), *after]).decode()
