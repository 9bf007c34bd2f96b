"""A stretch of convolutions, channels-last from end to end, with its weights laid out in a few launches."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from kopt.rules.conv import depthwise_conv
from kopt.rules.conv.gemm_conv import gemm_conv
from kopt.rules.conv.operands import crops, has_long_groups, is_narrow
from kopt.rules.conv.weight_launches import WeightLaunches
from kopt.rules.convolution import Convolution, as_convolution, layers
from kopt.rules.cudnn import one_tap
from kopt.rules.cudnn.folding import Layer, layer, with_biases_joined
from kopt.rules.cudnn.forms import Piece, can_fuse, form_of, has_one_tap, library_piece
from kopt.rules.cudnn.group_norm import group_norms, norm_nodes, with_biases_apart
from kopt.rules.cudnn.squeeze import squeeze
from kopt.rules.cudnn.stretches import is_channels_last, relaid, stretches
from kopt.rules.cudnn.upsampling import upsampled, upsampling
from kopt.rules.draft import Draft, Role, Rule
from kopt.rules.linear import RESHAPES
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.render import config_text, render

# What a stretch gives a nested draft in place of its first prepared tensor, so that many layers share one launch.
SharedWeight = Callable[[Convolution, WeightLaunches], str | None]

_NESTED: dict[Rule, SharedWeight | None] = {
    depthwise_conv.depthwise_conv: depthwise_conv.shared_weight,
    one_tap.one_tap: one_tap.shared_weight,
    gemm_conv: None,
}
_METHODS = {"flipped": "flipped weights", "phases": "one call a phase", "windows": "windows as channels"}


def channels_last(graph: RuleGraph) -> Iterator[Draft]:
    for stretch in filter(None, map(graph.region, stretches(graph))):
        convs = layers(stretch)
        nests = len(convs) > 1 and graph.environment.arch.startswith("sm_")
        # The other layers add their biases in a pass that they make anyway.
        apart = [conv for conv in convs if nests and not has_one_tap(conv) and not upsampling(stretch, conv)]
        region = with_biases_apart(stretch, apart)
        inside = relaid(region)
        offers = _offers(inside) if nests else []
        found = filter(None, (_draft(region, inside, offers, nests, fused) for fused in (True, False)))
        for draft in {render(draft): draft for draft in found}.values():
            draft.displaces = {Role.LAYER: _mistimed(stretch, convs)} if nests else {}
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
        is_layer = region.nodes[i].name == "convolution" or "pool" in region.nodes[i].name or norm_nodes(region, i)
        return bool(is_layer) and (x := region.operand(i)) in fed and not is_channels_last(region.tensor(x))

    between = fed & feeding
    return [i for i in region.site.nodes if region.inner(i) in between and is_mistimed(region.inner(i))]


def _offers(graph: RuleGraph) -> list[tuple[Draft, SharedWeight | None]]:
    """The Triton convolutions that can be nested in a stretch, whose inner values are channels-last."""
    found = ((draft, _NESTED[rule]) for rule in filter(graph.allows, _NESTED) for draft in rule(graph))
    return [(draft, weight) for draft, weight in found if len(draft.region.outputs) == 1 and _can_nest(graph, draft)]


def _can_nest(graph: RuleGraph, draft: Draft) -> bool:
    site = draft.region.site
    # A view's strides follow from its base's, which have changed. A kernel never makes a crop's base.
    convs = filter(None, (as_convolution(graph, i) for i in site.nodes))
    harmless = graph.weight_only.union(*(crops(graph, conv) for conv in convs))
    views = any(graph.nodes[i].kind == "view" and i not in harmless for i in site.nodes)
    return not views and all(graph.nodes[i].is_input or 3 <= len(graph.tensor(i).shape) <= 5 for i in site.inputs)


def _draft(
    region: Region, inside: RuleGraph, offers: Sequence[tuple[Draft, SharedWeight | None]], nests: bool, fused: bool
) -> Draft | None:
    """With `fused`, cuDNN keeps all that it is good at. The other draft is for when its choices are poor.

    `inside` is the region with its inner values channels-last.
    """
    launches, on_gpu, convs = WeightLaunches(region), region.environment.arch.startswith("sm_"), layers(region)
    forms = {conv.node: form_of(region, conv, phases=not fused) for conv in convs}
    pieces, in_library, taken, parts = list[Piece](), list[Layer](), set[int](), list[Draft]()

    def take(found: Iterable[Draft]) -> None:
        for part in found:
            if _can_nest(inside, part) and taken.isdisjoint(core := region.core(part.region.site)):
                parts.append(part)
                taken.update(core)

    take(upsampled(inside))
    take(squeeze(inside) if nests else ())
    for conv in (conv for conv in convs if conv.node not in taken):
        fuses = fused and on_gpu and can_fuse(region, conv, forms[conv.node])
        whole = layer(region, conv, taken) if fuses else Layer(conv, (conv.node,))
        # Only a trial can tell how cuDNN does with long groups, so each draft takes them one way.
        suits = conv.groups == 1 or (has_long_groups(conv) and conv.channels(region)[0] > 1)
        stays = whole.relu or (fused and suits and not has_one_tap(conv) and not is_narrow(region, conv))
        for part, shared_weight in () if stays else offers:
            if conv.node in part.region.site.nodes and taken.isdisjoint(core := region.core(part.region.site)):
                pieces.append(_nested(region, part, shared_weight and shared_weight(conv, launches)))
                taken |= core
                break
        else:
            in_library.append(whole)
            taken.update(whole.nodes)
    take(group_norms(inside, taken) if nests else ())
    methods = [_METHODS[forms[one.conv.node]] for one in in_library if forms[one.conv.node] != "direct"]
    methods += ["cuDNN's fused ReLU"] * any(_saves_a_pass(region, one) for one in in_library)
    methods += [f"{len(pieces)} in Triton"] * bool(pieces)
    methods += [part.summary for part in parts]
    pieces += [_nested(region, part) for part in parts]
    if len(convs) == 1 and convs[0].rank == 2 and not methods:
        return None  # Inductor does the same
    for one in with_biases_joined(region, in_library):
        pieces.append(library_piece(region, one, forms[one.conv.node], launches if on_gpu else None))
    count = f"{len(convs)} convolutions" if len(convs) > 1 else f"a {convs[0].rank}-D convolution"
    summary = ", ".join([f"{count} in channels-last", *dict.fromkeys(methods)])
    reread = {region.base(i) for part in parts for i in part.region.site.inputs}
    draft = _joined(region, summary, pieces, launches, reread)
    draft.beats_floor = any(part.beats_floor for part in parts)
    return draft


def _nested(region: Region, part: Draft, weight: str | None = None) -> Piece:
    """With its first config. Its data is channels-last, unless that is an input of the stretch."""
    site, result = part.region.site, part.region.site.outputs[-1]
    weights = [region.variable(i) for i in site.inputs if region.nodes[i].kind == "weight"]
    reads = tuple(i for i in site.inputs if region.nodes[i].kind != "weight")
    data = [region.variable(i) if i in region.inputs else f"channels_last({region.variable(i)})" for i in reads]
    piece = Piece((*(i for i in site.nodes if i != result), result), reads)
    piece.add(part.nested(data, weights, region.variables(site.outputs), config_text(part.configs[0])))
    if weight:
        piece.keep(piece.prepared[0], weight)
    return piece


def _saves_a_pass(region: Region, one: Layer) -> bool:
    """A pass that follows anyway, such as the copy into another layout, would do the ReLU for free."""
    result = one.nodes[-1]
    stays = result in region.outputs and is_channels_last(region.tensor(result))
    return one.relu and (stays or any(region.nodes[i].kind != "pointwise" for i in region.users[result]))


def _joined(region: Region, summary: str, pieces: Sequence[Piece], launches: WeightLaunches, reread: set[int]) -> Draft:
    """Several launches read each of the values `reread`."""
    covered = region.weight_only.union(region.inputs, *(piece.nodes for piece in pieces))
    others = (_replayed(region, i) for i in range(len(region.nodes)) if i not in covered)
    ordered = sorted([*pieces, *others], key=lambda piece: piece.nodes[-1])
    last_reader = {read: piece for piece in ordered for read in piece.reads}
    constants, kept = sorted(region.weight_only.intersection(last_reader)), region.weight_only.union(region.outputs)
    draft = Draft(region, summary, kernels=["kernels.layout", "cudnn.kernels.forms"], role=Role.STRETCH)
    draft.prepare.append(region.replay([*constants, *launches.needs, *(i for piece in pieces for i in piece.needs)]))
    launches.finish(draft)
    draft.prepare += [statement for piece in pieces for statement in piece.prepare]
    names = (*(name for piece in pieces for name in piece.prepared), *map(region.variable, constants))
    draft.prepared += dict.fromkeys(names)  # layers may share a weight
    for piece in ordered:
        draft.run += piece.run
        if piece.lazy and (result := piece.nodes[-1]) in reread and 3 <= len(region.tensor(result).shape) <= 5:
            draft.run.append("{0} = stored({0})".format(region.variable(result)))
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
    lazy = node.kind == "pointwise" or node.name in ("cat", "_to_copy")
    return Piece((number,), tuple(node.reads()), lazy=lazy, run=[f"{region.variable(number)} = {value}"])
