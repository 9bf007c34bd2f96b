"""What a stage needs to know of a replacement's source. It is read and not run, since no worker has tried it yet."""

import ast

from kopt.bundle.parsing import parsed
from kopt.bundle.sizes import SIZE_PREFIX, Sizes


def defines_kernel(source: str) -> bool:
    """The allow-list admits no decorators but Triton's."""
    return any(function.decorator_list for function in _functions(source))


def size_config(source: str, sizes: Sizes) -> dict[str, int]:
    """Those of a range's sizes that `run` takes, by their keywords."""
    runs = [function.args for function in _functions(source) if function.name == "run"]
    taken = {parameter.arg for run in runs for parameter in (*run.args, *run.kwonlyargs)}
    return {SIZE_PREFIX + name: size for name, size in sizes.items() if SIZE_PREFIX + name in taken}


def _functions(source: str) -> list[ast.FunctionDef]:
    try:
        return [node for node in parsed(source).body if isinstance(node, ast.FunctionDef)]
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []  # gate 1 will say what is wrong
