"""Writing a replacement's source: kernel files joined to a generated `prepare` and `run`."""

import ast
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources

from msgspec import Struct

from kopt.bundle.parsing import parsed
from kopt.graph.ir import Graph
from kopt.graph.printing import statement, variable

_KERNELS = "kopt.rules.kernels"
_HOOK_IMPORTS = ("import triton", "import triton.language as tl", "from triton.language.extra import libdevice")


class Hook(Struct, frozen=True):
    """A generated jit function. The statements of `prepare` make the `prepared` operands, and `run`'s the others."""

    name: str
    text: str
    operands: tuple[str, ...]
    prepare: tuple[str, ...]
    prepared: tuple[str, ...]
    run: tuple[str, ...]

    @property
    def arguments(self) -> str:
        """The operands as a tuple, for `run` to give the launcher."""
        return f"({', '.join(self.operands)}{',' * (len(self.operands) == 1)})"


class _File(Struct, frozen=True):
    imports: tuple[str, ...]
    needs: tuple[str, ...]
    header: str
    lines: tuple[tuple[str, bool], ...]  # and whether each is in a jit function


def module(summary: str, parts: Sequence[str], kernels: Iterable[str] = (), hooks: Sequence[Hook] = ()) -> str:
    """A whole source: the named files of `kernels/` with those that they import, the hooks, and then `parts`."""
    files: dict[str, _File] = {}

    def include(name: str) -> None:
        # A part may be another rule's whole source, with this file in it already.
        if name not in files and name != "hooks" and not any(_read(name).header in part for part in parts):
            for need in _read(name).needs:
                include(need)
            files[name] = _read(name)

    for name in kernels:
        include(name)
    imports = {"import torch", *(line for file in files.values() for line in file.imports)}
    imports.update(_HOOK_IMPORTS[: 2 + any("libdevice" in hook.text for hook in hooks)] if hooks else ())
    head = f'"""{summary}"""\n\n' + "\n".join(sorted(imports, key=lambda line: (line.startswith("from"), line)))
    bodies = [f"{file.header}\n\n\n{_spliced(file, hooks)}" for file in files.values()]
    return "\n\n\n".join([head, *bodies, *(hook.text for hook in hooks), *parts]) + "\n"


@functools.cache
def _read(name: str) -> _File:
    text = resources.files(_KERNELS).joinpath(f"{name}.py").read_text(encoding="utf-8")
    tree = parsed(text)
    found = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    own = {node: node.module for node in found if isinstance(node, ast.ImportFrom) and _KERNELS in str(node.module)}
    jitted = [node for node in tree.body if isinstance(node, ast.FunctionDef) and node.decorator_list]
    in_jit = {number for node in jitted for number in range(node.lineno, (node.end_lineno or 0) + 1)}
    return _File(
        tuple(ast.unparse(node) for node in found if node not in own),
        tuple(str(path).rpartition(".")[2] for path in own.values()),
        "\n".join(f"# {line}".rstrip() for line in (ast.get_docstring(tree) or "").splitlines()),
        tuple((line, number in in_jit) for number, line in enumerate(text.splitlines(), 1))[found[-1].end_lineno :],
    )


def _spliced(file: _File, hooks: Sequence[Hook]) -> str:
    """Inductor cannot pass a kernel a tuple of tensors, so each of a hook's operands gets a parameter."""
    operands = {f"{hook.name}_args": "".join(f"{name}, " for name in hook.operands) for hook in hooks}

    def splice(line: str) -> str:
        return re.sub(r"\b(\w+_args), ?", lambda found: operands.get(found[1], found[0]), line).rstrip()

    return "\n".join(splice(line) if in_jit else line for line, in_jit in file.lines).strip()


def configs(listed: Iterable[Mapping[str, object]]) -> str:
    return "CONFIGS = [\n" + "".join(f"    {dict(config)},\n" for config in listed).replace("'", '"') + "]"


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
    region: Graph,
    prepare: Sequence[str],
    prepared: Sequence[str],
    run: Sequence[str],
    keywords: Sequence[str] = (),
    hooks: Sequence[Hook] = (),
) -> list[str]:
    """`prepare`, which returns the variables `prepared`, and `run`, which takes them. With none, only `run`.

    The hooks' statements go first in each. What `run` then still needs of the weights is passed through `prepare`.
    """
    weights = inputs(region, "weight")
    prepare = [*(line for hook in hooks for line in hook.prepare), *prepare]
    prepared = [*prepared, *(name for hook in hooks for name in hook.prepared)]
    run = [*(line for hook in hooks for line in hook.run), *run]
    read = set(re.findall(r"\w+", "\n".join(run)))
    prepared += [name for name in weights if prepared and name in read and name not in prepared]
    parameters = [*inputs(region, "data"), *(prepared or weights), *keywords]
    parts = [function("prepare", weights, [*prepare, f"return {', '.join(prepared)}"])] if prepared else []
    return [*parts, function("run", parameters, run)]
