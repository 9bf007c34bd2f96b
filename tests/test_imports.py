"""The import directions, read from the sources and observed in fresh processes."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest
from bundles import sample_bundle

from kopt.bundle.writer import write_bundle

ROOT = Path(__file__).parents[1]
SOURCES = sorted(path for package in ("kopt", "kopt_cli") for path in (ROOT / package).rglob("*.py"))

# The parts of kopt, lowest first, and what each may import besides itself and SHARED. `__init__` is the public names.
SHARED = {"errors", "version"}
LAYERS = {
    "errors": set(),
    "version": set(),
    "progress": set(),
    "bundle": set(),
    "options": set(),
    "config": {"options"},
    "examples": set(),
    "spec": {"examples"},
    "_torch": set(),
    "graph": {"_torch", "bundle"},
    "runtime": {"_torch", "bundle", "graph", "spec"},
    "workers": {"_torch", "progress"},
    "capture": {"_torch", "bundle", "graph", "runtime", "spec", "workers"},
    "profile": {"_torch", "bundle", "graph", "runtime", "spec", "capture"},
    "gates": {"_torch", "bundle", "graph", "runtime", "spec", "workers", "capture", "profile"},
    "rules": {"bundle", "graph"},
    "agents": {"bundle", "gates", "graph", "options", "profile", "progress", "workers"},
}
LAYERS["pipeline"] = set(LAYERS)
LAYERS["__init__"] = {"pipeline", "runtime", "spec"}
LAYERS["kopt_cli"] = {"bundle", "config", "options", "pipeline", "spec"}


def imports(path):
    """Every dotted name that the file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def part(path):
    package, name, *_ = path.relative_to(ROOT).with_suffix("").parts
    return name if package == "kopt" else package


EDGES = [
    (part(path), name.split("."), f"{path.relative_to(ROOT)}: {name}") for path in SOURCES for name in imports(path)
]


def test_every_part_has_a_layer_and_may_import_only_those_below_it():
    assert set(map(part, SOURCES)) == set(LAYERS)
    order = list(LAYERS)
    assert [layer for i, layer in enumerate(order) if not LAYERS[layer].issubset(order[:i])] == []


def test_each_layer_imports_only_what_it_may():
    allowed = {layer: below | SHARED | {layer} for layer, below in LAYERS.items()}
    inner = [(layer, name[1:2], edge) for layer, name, edge in EDGES if name[0] == "kopt"]
    assert [edge for layer, target, edge in inner if not allowed[layer].intersection(target)] == []


def test_no_files_import_each_other_in_a_circle():
    files = {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path for path in SOURCES}

    def module_of(name):
        return name if not name or name in files else module_of(name.rpartition(".")[0])

    graph = {module: set(map(module_of, imports(path))) - {"", module} for module, path in files.items()}
    assert graph["kopt_cli.__main__"] == {"kopt_cli.main"}
    graphlib.TopologicalSorter(graph).prepare()  # its error lists the files of a circle


def test_each_package_is_imported_only_where_it_belongs():
    def allowed(layer):
        packages = {"kopt", "msgspec", *sys.stdlib_module_names}
        if layer == "kopt_cli":
            return packages | {"kopt_cli", "click"}
        if layer == "examples":
            return packages | {"torch", "triton", "helion"}
        if layer == "bundle":
            return packages | {"cryptography", "numpy"}
        if layer in ("errors", "options", "spec"):
            return packages
        own = {"agents": {"httpx"}, "_torch": {"sympy"}, "graph": {"sympy"}, "workers": {"ray"}}
        own["capture"] = {"transformers"}
        return packages | {"torch", "triton", "numpy"} | own.get(layer, set())

    assert [edge for layer, name, edge in EDGES if name[0] not in allowed(layer)] == []


def test_private_torch_modules_are_used_in_one_package():
    def private(path):
        names = [name.split(".") for name in imports(path)]
        attributes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute)]
        names += [[node.value.id, node.attr] for node in attributes if isinstance(node.value, ast.Name)]
        return any(name[0] == "torch" and any(x[0] == "_" and x[1] != "_" for x in name) for name in names)

    assert {path.parent for path in SOURCES if private(path)} == {
        ROOT / "kopt/_torch/serving",
        ROOT / "kopt/_torch/building",
    }


def test_what_serves_a_model_imports_nothing_that_patches_torch_for_a_build():
    serving = [path for path in SOURCES if part(path) in ("runtime", "graph") or path.parent.name == "serving"]
    assert [path for path in serving if any(name.startswith("kopt._torch.building") for name in imports(path))] == []


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip().split(".")[0] for line in done.stderr.splitlines()}


@pytest.mark.parametrize(
    "arguments",
    [
        ("-c", "import kopt; kopt.inspect({bundle!r})"),
        ("-m", "kopt_cli", "--help"),
        ("-m", "kopt_cli", "inspect", "{bundle}"),
    ],
)
def test_help_and_inspect_need_no_torch(tmp_path, arguments):
    bundle = str(tmp_path / "model.kopt")
    write_bundle(sample_bundle(), bundle)
    found = imported_by(*(argument.format(bundle=bundle) for argument in arguments))
    assert "kopt" in found
    assert not found & {"torch", "triton", "httpx", "cryptography"}
    assert ("numpy" in found) == ("--help" not in arguments)


def test_the_rules_need_no_torch():
    found = imported_by("-c", "import kopt.rules")
    assert "kopt" in found
    assert not found & {"torch", "triton"}


def test_the_runtime_needs_neither_httpx_nor_click():
    found = imported_by("-c", "import kopt; kopt.load")
    assert "torch" in found
    assert not found & {"httpx", "click", "kopt_cli"}
