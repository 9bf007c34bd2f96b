"""The sizes for which Dynamo would use a graph again."""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter

# Whether the guards pass, given the value of each thing that a size stands for.
Guard = Callable[[Callable[[int | str], int]], bool]


def guard_of(known: Sequence[tuple[Any, int | str]]) -> Guard:
    """`known` pairs a finished trace's sizes with what each stands for. What it assumed of others is taken to hold."""
    pairs = {(size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size), x) for size, x in known}
    meanings = {size: meaning for size, meaning in pairs if size.is_Symbol}
    conditions = {sympy.Ge(symbol, 2, evaluate=False) for symbol in meanings}
    for env in filter(None, {size.node.shape_env for size, _ in known if isinstance(size, torch.SymInt)}):
        conditions |= {env.replace(guard.expr) for guard in env.guards}
    wanted = (*pairs, *((condition, 1) for condition in conditions))
    usable = ((x, value) for x, value in wanted if x.free_symbols <= meanings.keys())
    facts = [(compile(PythonPrinter().doprint(x), "<guard>", "eval"), value) for x, value in usable]

    def holds(evaluate: Callable[[int | str], int]) -> bool:
        values = SYMPY_INTERP | {str(symbol): evaluate(meaning) for symbol, meaning in meanings.items()}
        try:
            return all(eval(code, values) == evaluate(value) for code, value in facts)
        except ZeroDivisionError:  # another guard rules these sizes out
            return False

    return holds
