"""Another rule's replacement as one step of a larger one."""

import ast

from kopt.bundle.allowlist.syntax import Scopes
from kopt.bundle.parsing import parsed
from kopt.graph.ir import Graph
from kopt.graph.printing import variable
from kopt.rules.cudnn.forms import Step
from kopt.rules.proposal import Proposal


class Nest:
    """Gathers replacements into one module. Each is there once, under names of its own, with its first config."""

    def __init__(self) -> None:
        self.imports: set[str] = set()
        self.parts: list[str] = []
        self._known: dict[str, tuple[str, int | None, str]] = {}

    def step(self, region: Graph, proposal: Proposal, weight: str | None) -> Step:
        """For a site with one output, whose data is channels-last unless it is an input of `region`.

        `weight` is an expression that takes the place of its first prepared tensor.
        """
        if proposal.source not in self._known:
            self._known[proposal.source] = self._include(proposal.source, f"part{len(self._known)}_")
        prefix, parameters, config = self._known[proposal.source]
        site, (result,) = proposal.site, proposal.site.outputs
        weights = [variable(region, i) for i in site.inputs if region.nodes[i].kind == "weight"]
        data = [i for i in site.inputs if region.nodes[i].kind != "weight"]
        prepare, prepared = [], []
        if parameters is not None:
            prepared = [f"prepared{result}_{i}" for i in range(parameters - len(data))]
            prepare = [f"{', '.join(prepared)} = {prefix}prepare({', '.join(weights)})"]
            prepare += [f"{prepared[0]} = {weight}"] if weight else []
        arguments = [
            variable(region, i) if i in region.inputs else f"channels_last({variable(region, i)})" for i in data
        ]
        run = f"{variable(region, result)} = {prefix}run({', '.join([*arguments, *(prepared or weights)])}{config})"
        nodes = (*(i for i in site.nodes if i != result), result)
        return Step(nodes, tuple(data), run, (), tuple(prepare), tuple(prepared))

    def _include(self, source: str, prefix: str) -> tuple[str, int | None, str]:
        """The prefix, the number of tensors that `run` takes if there is a `prepare`, and the config as arguments."""
        tree = parsed(source)
        scopes = Scopes(tree)
        imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        body = [node for node in tree.body if isinstance(node, ast.FunctionDef | ast.Assign | ast.AnnAssign)]
        functions = {node.name: node for node in body if isinstance(node, ast.FunctionDef)}
        names = [node for node in scopes.nodes if isinstance(node, ast.Name) and scopes.is_global(node)]
        own = {*functions, *(name.id for name in names if isinstance(name.ctx, ast.Store))}
        for name in names:
            name.id = prefix + name.id if name.id in own else name.id
        for function in functions.values():
            function.name = prefix + function.name
        self.imports.update(map(ast.unparse, imports))
        self.parts += map(ast.unparse, body)
        run = functions["run"].args
        parameters = len(run.args) - len(run.defaults) if "prepare" in functions else None
        return prefix, parameters, f", **{prefix}CONFIGS[0]" if "CONFIGS" in own else ""
