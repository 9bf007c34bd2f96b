"""From a draft to a replacement's source."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from kopt.bundle.schema import Setting
from kopt.graph.open_sizes import Size
from kopt.rules import kernel_files
from kopt.rules.draft import RETURN, Call, Config, Draft, Function, Statement
from kopt.rules.kernel_files import SPATIAL, Definition
from kopt.rules.matching import Replay

_JIT_IMPORTS = ("import triton", "import triton.language as tl", "from triton.language.extra import libdevice")


def render(draft: Draft) -> str:
    """The kernel files with all that they import, the generated functions, the configs, `prepare` and `run`."""
    module = _Module()
    module.add(draft, "")
    *blocks, run = module.blocks
    imports = "\n".join(sorted(module.imports, key=lambda line: (line.startswith("from"), line)))
    constants = [f"{name} = {value!r}" for name, value in module.constants.items()]
    if draft.configs:
        constants += ["CONFIGS = [", *(f"    {config_text(config)}," for config in draft.configs), "]"]
    return (
        "\n\n\n".join(filter(None, [f'"""{draft.summary}."""\n\n{imports}', *blocks, "\n".join(constants), run])) + "\n"
    )


def config_text(config: Config) -> str:
    """A config is the same across a range, so a size that varies counts as its upper bound."""
    return repr({name: int(value) if isinstance(value, Size) else value for name, value in config.items()})


def uses_triton(draft: Draft) -> bool:
    copied = any(x.jit for file in kernel_files.with_needs(draft.kernels) for x in file.definitions)
    generated = any(function.jit for function in _generated(draft))
    return copied or generated or bool(draft.own_kernels) or any(map(uses_triton, draft.parts()))


class _Module:
    """Gathers a draft and those nested in it. What comes out the same for several is there once."""

    def __init__(self) -> None:
        self.imports = {"import torch"}
        self.constants: dict[str, Setting] = {}
        self.blocks: dict[str, None] = {}
        self._prefixes: dict[tuple[str, ...], str] = {}
        self._parts: dict[int, str] = {}

    def add(self, draft: Draft, prefix: str) -> None:
        """`prefix` goes before the names that are this draft's own."""
        self.constants = {**draft.constants, **self.constants}  # an outer draft has the last word
        for part in draft.parts():
            self._add_part(part)
        files, generated = kernel_files.with_needs(draft.kernels), _generated(draft)
        replaced = {function.name for function in generated}
        definitions = [x for file in files for x in file.definitions]
        own = replaced | kernel_files.HOOK_NAMES | ({SPATIAL} if draft.spatial_varies else set())
        names = {name: prefix + name for name in _leading_to(definitions, own)}
        names |= {name: prefix + name for name in ("prepare", "run")}
        # Inductor cannot pass a kernel a tuple of tensors, so each of a hook's operands gets a parameter.
        filled = names | {f"{hook.name}_args": "".join(f"{x}, " for x in hook.operands) for hook in draft.hooks}
        filled[SPATIAL] = "" if draft.spatial_varies else ": tl.constexpr"
        blocks = [draft.own_kernels]
        for file in files:
            self.imports.update(file.imports)
            blocks += [file.header, *(x.text(filled) for x in file.definitions if x.name not in replaced)]
        self.imports.update(_JIT_IMPORTS if any(function.jit for function in generated) else ())
        blocks += [self._function(function, names) for function in (*generated, *_entry_points(draft))]
        self.blocks |= dict.fromkeys(blocks)

    def _add_part(self, part: Draft) -> None:
        alone = _Module()
        alone.add(part, "")
        if (code := tuple(alone.blocks)) not in self._prefixes:
            self._prefixes[code] = f"part{len(self._prefixes)}_"
            self.add(part, self._prefixes[code])
        self._parts[id(part)] = self._prefixes[code]

    def _function(self, function: Function, names: Mapping[str, str]) -> str:
        head = "@triton.jit\n" * function.jit + f"def {names[function.name]}({', '.join(function.parameters)}):"
        return "\n    ".join([head, *(line for statement in function.body for line in self._lines(statement, names))])

    def _lines(self, statement: Statement, names: Mapping[str, str]) -> Sequence[str]:
        if not isinstance(statement, Call):
            return statement.lines if isinstance(statement, Replay) else [statement]
        name, part, into = statement.function, statement.part, statement.into
        text = self._parts[id(part)] + name if part else names.get(name, name)
        text += f"[{statement.grid}]" * bool(statement.grid) + f"({', '.join(map(str, statement.arguments))})"
        text = f"return {text}" if into == RETURN else f"{into} = {text}" if into else text
        return [f"if {statement.when}:", f"    {text}"] if statement.when else [text]


def _generated(draft: Draft) -> list[Function]:
    return [*(function for hook in draft.hooks for function in hook.functions), *draft.functions]


def _leading_to(definitions: Sequence[Definition], names: Iterable[str]) -> set[str]:
    """These names, and the definitions that use them, however indirectly."""
    found, uses = set(names), [(x.name, x.uses) for x in definitions]
    while more := {name for name, used in uses if used & found} - found:
        found |= more
    return found


def _entry_points(draft: Draft) -> Iterator[Function]:
    code, weights = draft.whole(), draft.inputs("weight")
    if code.prepared:
        yield Function("prepare", weights, [*code.prepare, f"return {', '.join(code.prepared)}"], jit=False)
    keywords = [*draft.keywords, *(f"{name}={size}" for name, size in draft.region.size_keywords.items())]
    parameters = [*draft.inputs("data"), *(code.prepared or weights), *["*"] * bool(keywords), *keywords]
    yield Function("run", [*parameters, *["**config"] * bool(draft.configs)], code.run, jit=False)
