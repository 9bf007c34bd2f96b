"""A result that goes only into a `cat` along its columns, which the kernel can then write into."""

from msgspec import structs

from kopt.graph.ir import Node
from kopt.graph.open_sizes import varies
from kopt.rules.draft import Call, Code
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.matmul import permuted
from kopt.rules.matmul.groups import Group
from kopt.rules.shapes import dense


def with_cat(graph: RuleGraph, group: Group) -> Group:
    """The other parts are copied in, so the result must be most of the whole."""
    cat = graph.only_user(result := group.results[0])
    if not group.chain or cat is None or graph.nodes[cat].op != "aten.cat.default" or graph.nodes[cat].kind == "fixed":
        return group
    whole, own, parts = graph.tensor(cat), graph.tensor(result), _parts(graph.nodes[cat])
    others = [graph.tensor(part) for part in parts if part != result]
    rows = all(x.dtype == whole.dtype and x.shape[:-1] == whole.shape[:-1] and x.numel for x in (own, *others))
    plain = all(x == dense(x.shape, x.dtype, x.device) for x in (whole, own))
    if not (rows and plain) or varies(whole.shape[-1]) or permuted.find(graph, group.chain):
        return group
    if own.shape[-1] != group.sizes(graph)[1][0] or not own.shape[-1] < whole.shape[-1] < 2 * own.shape[-1]:
        return group
    joined = structs.replace(group, cat=cat)
    return joined if joined.region(graph) else group


def within(region: Region, group: Group) -> tuple[int, int]:
    """The result's first column in the whole, and the whole's width."""
    assert group.cat is not None
    return _firsts(region, group.cat)[_parts(region.nodes[group.cat]).index(group.chain[-1])], _width(region, group.cat)


def copies(region: Region, group: Group) -> Code:
    """Statements that fill the other columns of `outs[0]`, if there are any."""
    pairs = zip(_parts(region.nodes[group.cat]), _firsts(region, group.cat), strict=True) if group.cat else ()
    others = [(i, first) for i, first in pairs if i != group.chain[-1]]
    calls = [Call("fill_columns", ["outs[0]", region.variable(i), first]) for i, first in others]
    return Code(run=[region.replay(i for i, _ in others), *calls])


def _parts(cat: Node) -> list[int]:
    return list(cat.reads())


def _width(graph: RuleGraph, number: int) -> int:
    return graph.tensor(number).shape[-1]


def _firsts(graph: RuleGraph, cat: int) -> list[int]:
    widths = [_width(graph, part) for part in _parts(graph.nodes[cat])]
    return [sum(widths[:i]) for i in range(len(widths))]
