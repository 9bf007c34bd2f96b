"""Writing a replacement's source: kernel files joined to a generated `prepare` and `run`."""

import ast
from collections.abc import Iterable, Sequence
from importlib import resources

from kopt.graph.ir import Graph
from kopt.graph.printing import statement, variable


def module(summary: str, parts: Iterable[str], kernels: Iterable[str] = ()) -> str:
    """A whole source: the named files of `kernels/`, their imports merged, and then `parts`."""
    imports, bodies = {"import torch"}, []
    for name in kernels:
        text = resources.files("kopt.rules.kernels").joinpath(f"{name}.py").read_text(encoding="utf-8")
        tree = ast.parse(text)
        found = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        imports.update(map(ast.unparse, found))
        header = [f"# {line}".rstrip() for line in (ast.get_docstring(tree) or "").splitlines()]
        body = "\n".join(text.splitlines()[found[-1].end_lineno :]).strip()
        bodies.append("\n".join(header) + "\n\n\n" + body)
    head = f'"""{summary}"""\n\n' + "\n".join(sorted(imports, key=lambda line: (line.startswith("from"), line)))
    return "\n\n\n".join([head, *bodies, *parts]) + "\n"


def function(name: str, parameters: Iterable[str], body: Iterable[str]) -> str:
    return "\n    ".join([f"def {name}({', '.join(parameters)}):", *body])


def inputs(region: Graph, kind: str) -> list[str]:
    """The variables of the region's `data` or `weight` inputs, in order."""
    return [variable(region, i) for i in region.inputs if region.nodes[i].kind == kind]


def replay(region: Graph, wanted: Sequence[int]) -> list[str]:
    """Statements that compute these nodes from the region's inputs."""
    needed = set(wanted)
    for i in reversed(range(len(region.nodes))):
        if i in needed:
            needed.update(region.nodes[i].reads())
    return [statement(region, i) for i in sorted(needed) if not region.nodes[i].is_input]


def entry_points(
    region: Graph, prepare: Sequence[str], prepared: Sequence[str], run: Sequence[str], keywords: Sequence[str] = ()
) -> list[str]:
    """`prepare`, which returns the variables `prepared`, and `run`, which takes them. With none, only `run`."""
    weights = inputs(region, "weight")
    parameters = [*inputs(region, "data"), *(prepared or weights), *keywords]
    parts = [function("prepare", weights, [*prepare, f"return {', '.join(prepared)}"])] if prepared else []
    return [*parts, function("run", parameters, run)]
