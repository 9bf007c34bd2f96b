"""Sources as the agents see them: folded to fit a prompt, and completed with the functions that they call by name."""

import ast
import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from kopt.agents.prompting import count_tokens
from kopt.bundle.allowlist.syntax import Scopes
from kopt.bundle.parsing import parsed

ENTRY_POINTS = ("run", "prepare", "CONFIGS")


@dataclass(frozen=True)
class Statement:
    """One at module level, with the comments above it. A function's `outline` has its head and docstring alone."""

    names: tuple[str, ...]
    text: str
    uses: frozenset[str]
    outline: str = ""
    is_import: bool = False
    is_stub: bool = False


def statements(source: str) -> list[Statement]:
    """None for a source that does not parse. Gate 1 says what is wrong with it."""
    with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        tree, lines = parsed(source), [line.decode() for line in source.encode().splitlines(keepends=True)]
        scopes, starts = Scopes(tree), [0, *(node.end_lineno for node in tree.body)]
        return [_statement(node, scopes, lines, start) for node, start in zip(tree.body, starts, strict=False)]
    return []


def by_name(sources: Iterable[str]) -> dict[str, Statement]:
    """A later source's definition hides an earlier one's."""
    return {name: one for source in sources for one in statements(source) if not one.is_stub for name in one.names}


def folded(source: str, tokens: int, wanted: Sequence[str] = (), roots: Sequence[str] = ENTRY_POINTS) -> str:
    """Without what `roots` never reach. While that is too long, those furthest from them are outlined, or left out."""
    if count_tokens(source) <= tokens or not (parts := statements(source)):
        return source
    order = _reached([*wanted, *roots], by_name([source]))
    texts = {part: part.text for part in parts if part in order or not part.outline}
    excess = count_tokens("".join(texts.values())) - tokens
    spare = [part for part in reversed(order) if part.outline and part.names[0] not in roots]
    for part, shorter in [*((part, part.outline) for part in spare), *((part, "") for part in spare)]:
        if excess > 0 and (saved := count_tokens(texts[part]) - count_tokens(shorter)) > 0:
            texts[part], excess = shorter, excess - saved
    return "".join(texts.values())


def linked(source: str, library: Mapping[str, Statement]) -> str:
    """With the library's definition of each name that the source uses, and has not defined or has left folded."""
    written = statements(source)
    stubs = {part.names[0]: part for part in written if part.is_stub and part.names[0] in library}
    parts = [part for part in written if part not in stubs.values()]
    own = {name: part for part in parts for name in part.names}
    wanted = sorted({name for part in parts for name in part.uses} | (stubs.keys() & ENTRY_POINTS))
    needed = _reached(wanted, {name: part for name, part in library.items() if name not in own})
    if not needed:
        return source
    # Python runs a module from the top, so imports come first, and what is borrowed before the source's own.
    head = next((i for i, part in enumerate(parts) if part.names and not part.is_import), len(parts))
    borrowed = sorted((x for x in dict.fromkeys(library.values()) if x in needed), key=lambda x: not x.is_import)
    first = _after_their_uses([*parts[:head], *borrowed], {**library, **own})
    return "".join(x.text.rstrip("\n") + "\n" for x in (*first, *(part for part in parts if part not in first)))


def prefixed(source: str, prefix: str) -> str:
    """With the prefix before each name that it defines, so that several sources can stand in one module."""
    tree = parsed(source)
    scopes, own = Scopes(tree), {name for name, part in by_name([source]).items() if not part.is_import}
    renamed = [x for x in scopes.nodes if isinstance(x, ast.Name) and x.id in own and scopes.is_global(x)]
    for name in renamed:
        name.id = prefix + name.id
    for function in (node for node in tree.body if isinstance(node, ast.FunctionDef)):
        function.name = prefix + function.name
    return ast.unparse(tree) + "\n"


def _reached(names: Iterable[str], definitions: Mapping[str, Statement]) -> list[Statement]:
    """The nearest first."""
    found = list(dict.fromkeys(definitions[name] for name in names if name in definitions))
    for part in found:
        found += dict.fromkeys(x for name in sorted(part.uses) if (x := definitions.get(name)) and x not in found)
    return found


def _after_their_uses(parts: Sequence[Statement], definitions: Mapping[str, Statement]) -> list[Statement]:
    """In their order, each after the definitions that it needs."""
    seen, done, todo = set[Statement](), [], list(reversed(parts))
    while todo:
        if (part := todo[-1]) in seen:
            done.append(todo.pop())
        else:
            seen.add(part)
            todo += [x for name in sorted(part.uses) if (x := definitions.get(name)) and x not in seen]
    return list(dict.fromkeys(done))


def _statement(node: ast.stmt, scopes: Scopes, lines: Sequence[str], start: int) -> Statement:
    text = "".join(lines[start : node.end_lineno])
    variables = [x for x in ast.walk(node) if isinstance(x, ast.Name) and scopes.is_global(x)]
    uses = frozenset(x.id for x in variables if isinstance(x.ctx, ast.Load))
    if isinstance(node, ast.Import | ast.ImportFrom):
        return Statement(tuple((x.asname or x.name).partition(".")[0] for x in node.names), text, uses, is_import=True)
    if not isinstance(node, ast.FunctionDef):
        return Statement(tuple(x.id for x in variables if not isinstance(x.ctx, ast.Load)), text, uses)
    code = node.body[ast.get_docstring(node) is not None :]
    is_stub = len(code) == 1 and ast.unparse(code[0]) == "..."
    head = "".join(lines[start : code[0].lineno - 1]) if code and code[0].lineno > node.lineno else ""
    return Statement((node.name,), text, uses, f"{head}    ...  # folded\n" if head else text, is_stub=is_stub)
