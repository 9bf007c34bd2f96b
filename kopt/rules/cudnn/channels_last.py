"""A stretch of convolutions, channels-last from end to end, with its weights laid out in a few launches."""

from collections.abc import Callable, Iterator, Sequence

from kopt.rules.conv import depthwise_conv
from kopt.rules.conv.gemm_conv import gemm_conv
from kopt.rules.conv.operands import is_narrow
from kopt.rules.conv.weight_launches import WeightLaunches
from kopt.rules.convolution import Convolution, layers
from kopt.rules.cudnn import one_tap
from kopt.rules.cudnn.folding import Layer, layer, with_biases_joined
from kopt.rules.cudnn.forms import Piece, can_fuse, form_of, has_one_tap, library_piece
from kopt.rules.cudnn.stretches import is_channels_last, relaid, stretches
from kopt.rules.draft import Draft, Role, Rule
from kopt.rules.linear import RESHAPES
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.render import config_text

# What a stretch gives a nested draft in place of its first prepared tensor, so that many layers share one launch.
SharedWeight = Callable[[Convolution, WeightLaunches], str | None]

_NESTED: dict[Rule, SharedWeight | None] = {
    depthwise_conv.depthwise_conv: depthwise_conv.shared_weight,
    one_tap.one_tap: one_tap.shared_weight,
    gemm_conv: None,
}
_METHODS = {"flipped": "flipped weights", "phases": "one call a phase", "windows": "windows as channels"}


def channels_last(graph: RuleGraph) -> Iterator[Draft]:
    for region in filter(None, map(graph.region, stretches(graph))):
        convs = layers(region)
        nests = len(convs) > 1 and graph.environment.arch.startswith("sm_")
        offers = _offers(relaid(region)) if nests else []
        first, second = (_draft(region, convs, offers, fused) for fused in (True, False))
        for draft in filter(None, [first] if first == second else [first, second]):
            draft.displaces = {Role.LAYER: _mistimed(region, convs)} if nests else {}
            yield draft


def _mistimed(region: Region, convs: Sequence[Convolution]) -> list[int]:
    """Layers between two others, which eager does not hold channels-last, by their numbers in the whole graph.

    Alone, their baseline has two layout copies that the model never makes, and that false gain could displace the
    stretch. The stretch nests their kernels wherever those can win in its own layout.
    """
    fed, feeding = {conv.node for conv in convs}, {conv.x for conv in convs}
    for i, node in enumerate(region.nodes):
        fed.update([i] if fed.intersection(node.reads()) else [])
    for i in reversed(range(len(region.nodes))):
        feeding.update(region.nodes[i].reads() if i in feeding else ())

    def is_mistimed(i: int) -> bool:
        is_layer = region.nodes[i].name == "convolution" or "pool" in region.nodes[i].name
        return is_layer and (x := region.operand(i)) in fed and not is_channels_last(region.tensor(x))

    between = fed & feeding
    return [i for i in region.site.nodes if region.inner(i) in between and is_mistimed(region.inner(i))]


def _offers(graph: RuleGraph) -> list[tuple[Draft, SharedWeight | None]]:
    """The Triton convolutions that can be nested in a stretch, whose inner values are channels-last."""

    def can_nest(draft: Draft) -> bool:
        site = draft.region.site
        # A view's strides follow from its base's, which have changed.
        views = any(graph.nodes[i].kind == "view" and i not in graph.weight_only for i in site.nodes)
        known = all(graph.nodes[i].is_input or 3 <= len(graph.tensor(i).shape) <= 5 for i in site.inputs)
        return len(site.outputs) == 1 and known and not views

    return [
        (draft, _NESTED[rule]) for rule in filter(graph.allows, _NESTED) for draft in rule(graph) if can_nest(draft)
    ]


def _draft(
    region: Region, convs: Sequence[Convolution], offers: Sequence[tuple[Draft, SharedWeight | None]], fused: bool
) -> Draft | None:
    """With `fused`, cuDNN keeps all that it is good at. The other draft is for when its choices are poor."""
    launches, on_gpu = WeightLaunches(region), region.environment.arch.startswith("sm_")
    forms = {conv.node: form_of(region, conv, phases=not fused) for conv in convs}
    pieces, in_library, taken = list[Piece](), list[Layer](), set[int]()
    for conv in (conv for conv in convs if conv.node not in taken):
        fuses = fused and on_gpu and can_fuse(region, conv, forms[conv.node])
        whole = layer(region, conv, taken) if fuses else Layer(conv, (conv.node,))
        stays = whole.relu or (fused and conv.groups == 1 and not has_one_tap(conv) and not is_narrow(region, conv))
        for part, shared_weight in () if stays else offers:
            if conv.node in part.region.site.nodes and taken.isdisjoint(core := region.core(part.region.site)):
                pieces.append(_nested(region, part, shared_weight and shared_weight(conv, launches)))
                taken |= core
                break
        else:
            in_library.append(whole)
            taken.update(whole.nodes)
    methods = [_METHODS[forms[one.conv.node]] for one in in_library if forms[one.conv.node] != "direct"]
    methods += ["cuDNN's fused ReLU"] * any(_saves_a_pass(region, one) for one in in_library)
    methods += [f"{len(pieces)} in Triton"] * bool(pieces)
    if len(convs) == 1 and convs[0].rank == 2 and not methods:
        return None  # Inductor does the same
    for one in with_biases_joined(region, in_library):
        pieces.append(library_piece(region, one, forms[one.conv.node], launches if on_gpu else None))
    count = f"{len(convs)} convolutions" if len(convs) > 1 else f"a {convs[0].rank}-D convolution"
    return _joined(region, ", ".join([f"{count} in channels-last", *dict.fromkeys(methods)]), pieces, launches)


def _nested(region: Region, part: Draft, weight: str | None) -> Piece:
    """With its first config. Its data is channels-last, unless that is an input of the stretch."""
    site, (result,) = part.region.site, part.region.site.outputs
    weights = [region.variable(i) for i in site.inputs if region.nodes[i].kind == "weight"]
    reads = tuple(i for i in site.inputs if region.nodes[i].kind != "weight")
    data = [region.variable(i) if i in region.inputs else f"channels_last({region.variable(i)})" for i in reads]
    piece = Piece((*(i for i in site.nodes if i != result), result), reads)
    piece.add(part.nested(data, weights, region.variable(result), config_text(part.configs[0])))
    if weight:
        piece.keep(piece.prepared[0], weight)
    return piece


def _saves_a_pass(region: Region, one: Layer) -> bool:
    """A pass that follows anyway, such as the copy into another layout, would do the ReLU for free."""
    result = one.nodes[-1]
    stays = result in region.outputs and is_channels_last(region.tensor(result))
    return one.relu and (stays or any(region.nodes[i].kind != "pointwise" for i in region.users[result]))


def _joined(region: Region, summary: str, pieces: Sequence[Piece], launches: WeightLaunches) -> Draft:
    covered = region.weight_only.union(region.inputs, *(piece.nodes for piece in pieces))
    others = (_replayed(region, i) for i in range(len(region.nodes)) if i not in covered)
    ordered = sorted([*pieces, *others], key=lambda piece: piece.nodes[-1])
    last_reader = {read: piece for piece in ordered for read in piece.reads}
    constants, kept = sorted(region.weight_only.intersection(last_reader)), region.weight_only.union(region.outputs)
    draft = Draft(region, summary, kernels=["kernels.layout", "cudnn.kernels.forms"], role=Role.STRETCH)
    draft.prepare.append(region.replay([*constants, *launches.needs, *(i for piece in pieces for i in piece.needs)]))
    launches.finish(draft)
    draft.prepare += [statement for piece in pieces for statement in piece.prepare]
    draft.prepared += [*(name for piece in pieces for name in piece.prepared), *map(region.variable, constants)]
    for piece in ordered:
        draft.run += piece.run
        # The gates run this eagerly, and a whole network's activations may not fit at once.
        if spent := [i for i in sorted(set(piece.reads)) if last_reader[i] is piece and i not in kept]:
            draft.run.append(f"del {region.variables(spent)}")
    draft.run.append(f"return {region.variables(region.outputs)}")
    return draft


def _replayed(region: Region, number: int) -> Piece:
    """The node's own op, in a form that takes any strides."""
    node = region.nodes[number]
    if node.op in RESHAPES:
        value = f"{region.literal(node.args[0])}.reshape({region.literal(node.args[1])})"
    else:
        dense = node.args[:1] if node.name == "native_group_norm" else ()
        value = region.call(number, lambda arg: region.literal(arg) + ".contiguous()" * (arg in dense))
    return Piece((number,), tuple(node.reads()), run=[f"{region.variable(number)} = {value}"])
