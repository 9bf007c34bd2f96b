"""Reading the Python module that Inductor writes: its kernels, and the statements that launch them."""

import ast
import collections
import copy
import io
import tokenize
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from kopt._torch.building.provenance import EXTERN
from kopt.bundle.parsing import parsed

_HANDLE = "[Provenance debug handles]"
_LIBRARIES = ("aten.", "torch.ops.", "extern_kernels.")
MARK = "_kopt_mark"


@dataclass(frozen=True)
class Statement:
    """One launch in `call`. `handle` is its key in Inductor's provenance data."""

    name: str
    kind: Literal["triton", "cpp", "vendor"]
    handle: str
    source: str


def instrument(text: str) -> tuple[list[Statement], ast.Module]:
    """The launches in order, and a module that defines `call` with `_kopt_mark()` before and after each."""
    tree = parsed(text)
    call = next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == "call")
    tokens = tokenize.generate_tokens(io.StringIO(text).readline)
    comments = collections.deque(
        (token.start[0], token.string.partition(_HANDLE)[2].strip())
        for token in tokens
        if token.type == tokenize.COMMENT and _HANDLE in token.string and token.start[0] > call.lineno
    )
    handles: dict[str, str] = {}
    kernels = _kernels(tree)
    found: list[Statement] = []

    def visit(body: list[ast.stmt]) -> list[ast.stmt]:
        marked: list[ast.stmt] = []
        for statement in body:
            if isinstance(statement, ast.With):
                statement.body = visit(statement.body)
            while comments and comments[0][0] < statement.lineno:
                handle = comments.popleft()[1]
                handles[handle.rpartition(":")[0]] = handle
            launch = _launch(statement, handles, kernels)
            found.extend([launch] if launch else [])
            mark = parsed(f"{MARK}()").body
            marked += [*mark, statement, *mark] if launch else [statement]
        return marked

    call.body = visit(call.body)
    return found, ast.fix_missing_locations(ast.Module([call], []))


def _launch(
    statement: ast.stmt, handles: dict[str, str], kernels: dict[str, tuple[Literal["triton", "cpp"], str]]
) -> Statement | None:
    """`handles` holds the latest one for each name, until a launch takes it."""
    if not isinstance(statement, ast.Expr | ast.Assign) or not isinstance(statement.value, ast.Call):
        return None
    name = ast.unparse(statement.value.func).removesuffix(".run")
    if not (name in kernels or name in handles or name.startswith(_LIBRARIES) or name.endswith(".copy_")):
        return None
    kind, source = kernels.get(name) or ("vendor", ast.unparse(statement.value))
    handle = handles.pop(name, "") or (handles.get(EXTERN, "") if kind == "vendor" else "")
    short = name.removeprefix("torch.ops.").removeprefix("extern_kernels.").removesuffix(".default")
    return Statement("copy_" if name.endswith(".copy_") else short, kind, handle, source)  # type: ignore[arg-type]


def _kernels(tree: ast.Module) -> dict[str, tuple[Literal["triton", "cpp"], str]]:
    """The source of each `name = async_compile.…(…)`, and from torch 2.16 of each Triton kernel that is a function."""
    kernels: dict[str, tuple[Literal["triton", "cpp"], str]] = {}
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef) and node.decorator_list}
    for name, function in functions.items():
        if ast.unparse(function.decorator_list[0]).startswith("triton_heuristics."):
            kernels[name] = "triton", _without_decorators(_with_helpers(function, functions))
    for node in tree.body:
        if not (isinstance(node, ast.Assign) and isinstance(node.value, ast.Call)):
            continue
        owner, _, method = ast.unparse(node.value.func).partition(".")
        if owner == "async_compile":
            texts = [arg.value for arg in node.value.args if isinstance(arg, ast.Constant)]
            text = str(texts[-1]) if texts else ""
            source = _without_decorators(parsed(text).body) if method == "triton" else text.strip()
            kernels[ast.unparse(node.targets[0])] = ("cpp" if method.startswith("cpp") else "triton", source)
    return kernels


def _with_helpers(kernel: ast.FunctionDef, functions: dict[str, ast.FunctionDef]) -> list[ast.FunctionDef]:
    used = [kernel]
    for function in used:
        names = {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}
        used += [helper for name in names if (helper := functions.get(name)) and helper not in used]
    return sorted(used, key=lambda function: function.lineno)


def _without_decorators(statements: Sequence[ast.stmt]) -> str:
    """Inductor's decorators hold pages of metadata, and paths."""
    functions = [copy.copy(node) for node in statements if isinstance(node, ast.FunctionDef)]
    for function in functions:
        function.decorator_list = []
    return "\n\n".join(map(ast.unparse, functions))
