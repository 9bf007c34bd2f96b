"""A stretch of convolutions, channels-last from end to end, with its weights laid out in a few launches."""

from collections.abc import Iterator, Sequence

from msgspec import structs

from kopt.bundle.schema import Environment
from kopt.graph.ir import Graph
from kopt.graph.printing import literal, statement, variable
from kopt.graph.regions import Cutter, Site, extract
from kopt.rules import source
from kopt.rules.conv import depthwise, implicit_gemm
from kopt.rules.conv.operands import is_narrow
from kopt.rules.conv.weight_launches import WeightLaunches
from kopt.rules.convolution import Convolution, as_convolution
from kopt.rules.cudnn import one_tap
from kopt.rules.cudnn.folding import Layer, layer, with_biases_joined
from kopt.rules.cudnn.forms import Step, can_fuse, form_of, has_one_tap, library_step
from kopt.rules.cudnn.nesting import Nest
from kopt.rules.cudnn.stretches import is_channels_last, relaid, stretches
from kopt.rules.linear import RESHAPES
from kopt.rules.proposal import Proposal

_ALONE = ("gemm_conv", "direct_conv", "depthwise_conv", "pool")
_NESTED = (depthwise.propose, one_tap.propose, implicit_gemm.propose)
_METHODS = {"flipped": "flipped weights", "phases": "one call a phase", "windows": "windows as channels"}


def propose(cutter: Cutter, environment: Environment) -> Iterator[Proposal]:
    for nodes in stretches(cutter):
        if site := cutter.cut(nodes):
            inside = Cutter(extract(cutter.graph, site))
            numbers = (i for i in range(len(inside.graph.nodes)) if i not in inside.weight_only)
            convs = list(filter(None, (as_convolution(inside.graph, i) for i in numbers)))
            nests = len(convs) > 1 and environment.arch.startswith("sm_")
            kernels = _kernels(inside.graph, environment) if nests else []
            found = (_write(site, inside, convs, kernels, environment, fused) for fused in (True, False))
            outdone = _mistimed(site, inside, convs) if nests else frozenset()
            for proposal in dict.fromkeys(filter(None, found)):
                yield structs.replace(proposal, outdoes=outdone)


def _mistimed(site: Site, cutter: Cutter, convs: Sequence[Convolution]) -> frozenset[tuple[str, int]]:
    """Layers between two others, which eager does not hold channels-last, with the rules that would take them alone.

    Alone, their baseline has two layout copies that the model never makes, and that false gain could displace the
    stretch. The stretch nests the kernels of `_NESTED` wherever those can win in its own layout.
    """
    region, numbers = cutter.graph, (*site.inputs, *site.nodes)
    fed, feeding = {conv.node for conv in convs}, {conv.x for conv in convs}
    for i, node in enumerate(region.nodes):
        fed.update([i] if fed.intersection(node.reads()) else [])
    for i in reversed(range(len(region.nodes))):
        feeding.update(region.nodes[i].reads() if i in feeding else ())
    layers = (i for i in fed & feeding if region.nodes[i].name == "convolution" or "pool" in region.nodes[i].name)
    operands = {i: next(region.nodes[i].reads()) for i in layers}
    inner = (i for i, x in operands.items() if x in fed and not is_channels_last(region.tensor(x)))
    return frozenset((rule, numbers[i]) for i in inner for rule in _ALONE)


def _kernels(region: Graph, environment: Environment) -> list[Proposal]:
    """The Triton convolutions for the region, were it channels-last."""
    cutter = Cutter(relaid(region))
    found = (proposal for rule in _NESTED for proposal in rule(cutter, environment))
    return [proposal for proposal in found if _can_nest(cutter, proposal.site)]


def _can_nest(cutter: Cutter, site: Site) -> bool:
    graph = cutter.graph
    # A view's strides follow from its base's, which have changed.
    views = any(graph.nodes[i].kind == "view" and i not in cutter.weight_only for i in site.nodes)
    known = all(graph.nodes[i].is_input or 3 <= len(graph.tensor(i).shape) <= 5 for i in site.inputs)
    return len(site.outputs) == 1 and known and not views


def _write(
    site: Site,
    cutter: Cutter,
    convs: Sequence[Convolution],
    kernels: Sequence[Proposal],
    environment: Environment,
    fused: bool,
) -> Proposal | None:
    """With `fused`, cuDNN keeps all that it is good at. The other proposal is for when its choices are poor."""
    region, nest, launches = cutter.graph, Nest(), WeightLaunches(cutter.graph)
    on_gpu = environment.arch.startswith("sm_")
    forms = {conv.node: form_of(region, conv, environment, phases=not fused) for conv in convs}
    steps: list[Step] = []
    layers: list[Layer] = []
    taken: set[int] = set()
    for conv in convs:
        if conv.node in taken:
            continue
        fuses = fused and on_gpu and can_fuse(region, conv, forms[conv.node], environment)
        whole = layer(cutter, conv, taken) if fuses else Layer(conv, (conv.node,))
        offers = (one for one in kernels if conv.node in one.site.nodes and taken.isdisjoint(cutter.core(one.site)))
        stays = whole.relu or (fused and conv.groups == 1 and not has_one_tap(conv) and not is_narrow(region, conv))
        if not stays and (kernel := next(offers, None)):
            steps.append(nest.step(region, kernel, _shared_weight(region, conv, kernel, launches)))
            taken |= cutter.core(kernel.site)
        else:
            layers.append(whole)
            taken.update(whole.nodes)
    methods = [_METHODS[forms[one.conv.node]] for one in layers if forms[one.conv.node] != "direct"]
    methods += ["cuDNN's fused ReLU"] * any(_saves_a_pass(cutter, one) for one in layers)
    methods += [f"{len(steps)} in Triton"] * bool(steps)
    if len(convs) == 1 and convs[0].rank == 2 and not methods:
        return None  # Inductor does the same
    count = f"{len(convs)} convolutions" if len(convs) > 1 else f"a {convs[0].rank}-D convolution"
    summary = ", ".join([f"{count} in channels-last", *dict.fromkeys(methods)])
    for one in with_biases_joined(cutter, layers):
        steps.append(library_step(region, one, forms[one.conv.node], environment, launches if on_gpu else None))
    parts = [*sorted(nest.imports), *nest.parts, *launches.parts, *_entry_points(cutter, steps, launches)]
    text = source.module(f"{summary[0].upper()}{summary[1:]}.", parts, ["layout", "library_forms", *launches.kernels])
    return Proposal("channels_last", site, text, summary, uses_triton=bool(nest.parts or launches.kernels))


def _shared_weight(region: Graph, conv: Convolution, kernel: Proposal, launches: WeightLaunches) -> str | None:
    if kernel.rule == "one_tap":
        return one_tap.shared_weight(region, conv, launches)
    return depthwise.shared_weight(conv, launches) if kernel.rule == "depthwise_conv" else None


def _saves_a_pass(cutter: Cutter, one: Layer) -> bool:
    """A pass that follows anyway, such as the copy into another layout, would do the ReLU for free."""
    region, result = cutter.graph, one.nodes[-1]
    stays = result in region.outputs and is_channels_last(region.tensor(result))
    return one.relu and (stays or any(region.nodes[i].kind != "pointwise" for i in cutter.users[result]))


def _entry_points(cutter: Cutter, steps: Sequence[Step], launches: WeightLaunches) -> list[str]:
    region = cutter.graph
    covered = cutter.weight_only.union(region.inputs, *(step.nodes for step in steps))
    others = (_replayed(region, i) for i in range(len(region.nodes)) if i not in covered)
    ordered = sorted([*steps, *others], key=lambda step: step.nodes[-1])
    last_reader = {read: step for step in ordered for read in step.reads}
    run, kept = [], cutter.weight_only.union(region.outputs)
    for step in ordered:
        run.append(step.run)
        # The gates run this eagerly, and a whole network's activations may not fit at once.
        if spent := [i for i in sorted(set(step.reads)) if last_reader[i] is step and i not in kept]:
            run.append(f"del {', '.join(variable(region, i) for i in spent)}")
    run.append(f"return {', '.join(variable(region, i) for i in region.outputs)}")
    constants = sorted(cutter.weight_only.intersection(last_reader))
    prepare = source.replay(region, [*constants, *launches.needs, *(need for step in steps for need in step.needs)])
    prepare += [*launches.statements, *(line for step in steps for line in step.prepare)]
    prepared = [*(name for step in steps for name in step.prepared), *(variable(region, i) for i in constants)]
    return source.entry_points(region, prepare, prepared, run)


def _replayed(region: Graph, number: int) -> Step:
    """The node's own op, in a form that takes any strides."""
    node, text = region.nodes[number], statement(region, number)
    if node.op in RESHAPES:
        text = f"{variable(region, number)} = {literal(region, node.args[0])}.reshape({literal(region, node.args[1])})"
    elif node.name == "native_group_norm":
        x = literal(region, node.args[0])
        text = text.replace(f"({x},", f"({x}.contiguous(),", 1)
    return Step((number,), tuple(node.reads()), text)
