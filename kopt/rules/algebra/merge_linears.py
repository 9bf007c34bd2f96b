"""Linear ops on one input, with the sums, scales and feature pools among them, as one linear op."""

from collections.abc import Iterator

from msgspec import Struct

from kopt.bundle.schema import Environment
from kopt.graph.ir import Graph
from kopt.graph.printing import literal, op_names, variable
from kopt.graph.regions import Cutter, Site, extract
from kopt.rules import source, split
from kopt.rules.algebra import costs, infinities, remainder
from kopt.rules.algebra.affine import FLOATS
from kopt.rules.algebra.channels import channelwise, varies_only_along, vector
from kopt.rules.algebra.pooling import POOLS, pool_settings
from kopt.rules.algebra.remainder import Rewrite, reshaped_to
from kopt.rules.linear import LIBRARY_CALLS, Linear, as_linear, reshapes
from kopt.rules.proposal import Proposal


class _Form(Struct, frozen=True):
    """A node's value is x @ m.T + b, for the same rows x throughout. `lines` set m and b, named by node number.

    A root's lines read its weight through `lift`. `sums` says whether an element of m adds up several products.
    """

    columns: int
    parents: tuple[int, ...]
    lines: tuple[str, ...]
    biased: bool
    sums: bool


def propose(cutter: Cutter, environment: Environment) -> Iterator[Proposal]:
    taken: set[int] = set()
    for roots in _roots(cutter):
        site = next(_sites(cutter, [root for root in roots if root.node not in taken], environment), None)
        if site is None:
            continue
        taken.update(site.nodes)
        rewrite, saved = _write(extract(cutter.graph, site), environment)
        found = next(rewrite.delegated(split.RULES, environment), None) if environment.device == "cuda" else None
        if found and not saved:
            continue  # the split kernel applies scales and offsets itself
        text, uses_triton = (found[0], True) if found else rewrite.plain()
        yield Proposal("merge_linears", site, text, rewrite.summary, uses_triton, beats_floor=True)


def _roots(cutter: Cutter) -> list[list[Linear]]:
    """The linear ops, grouped by the rows that they read."""
    graph = cutter.graph
    groups: dict[tuple[int, tuple[int, ...]], list[Linear]] = {}
    for linear in filter(None, (_layer(cutter, number) for number in range(len(graph.nodes)))):
        groups.setdefault((reshapes(graph, linear.left)[-1], graph.tensor(linear.left).shape), []).append(linear)
    return list(groups.values())


def _layer(cutter: Cutter, number: int) -> Linear | None:
    """A product of data and weights, with at most one bias for each column."""
    graph, linear = cutter.graph, as_linear(cutter.graph, number)
    if linear is None or number in cutter.weight_only or len(graph.tensor(number).shape) > 2:
        return None
    if any(i is not None and i not in cutter.weight_only for i in (linear.right, linear.bias)):
        return None
    if linear.bias is not None and not varies_only_along(graph, linear.bias, 2, 1):
        return None
    return linear if graph.tensor(number).dtype in FLOATS and 0 not in linear.sizes(graph) else None


def _sites(cutter: Cutter, roots: list[Linear], environment: Environment) -> Iterator[Site]:
    """Those that save arithmetic, the most first; or else a pass that Inductor has no other kernel to fuse with."""
    graph, forms = cutter.graph, _forms(cutter, roots)
    for saved, last in sorted(((_saved(graph, forms, roots[0], i), i) for i in forms), reverse=True):
        nodes = _members(forms, last)
        passes = any(graph.nodes[i].kind != "view" and forms[i].parents for i in nodes)
        if saved > 0 or (saved == 0 and passes and _is_stored(cutter, last)):
            site = cutter.cut(nodes.union(*(reshapes(graph, x.left)[:-1] for x in roots if x.node in nodes)))
            if site and site.outputs == (last,) and _pays(graph, forms, roots[0], last, environment):
                yield site


def _pays(graph: Graph, forms: dict[int, _Form], root: Linear, last: int, environment: Environment) -> bool:
    """The merged weight is written and read again. A product of two weights is taken twice, in float64."""
    x, members = graph.tensor(root.left), _members(forms, last)
    (rows, k), size = x.shape, graph.tensor(root.right).nbytes / graph.tensor(root.right).numel
    saved = costs.product_bytes(environment, x.dtype, 2 * rows * _saved(graph, forms, root, last))
    saved += sum(2 * graph.tensor(i).nbytes for i in members if graph.nodes[i].kind != "view" and i != last)
    spent = 2 * size * forms[last].columns * k
    for linear in filter(None, (as_linear(graph, i) for i in members if forms[i].parents)):
        inner, columns = graph.tensor(linear.right).shape
        flops, held = 2 * columns * inner * k, columns * inner + inner * k + columns * k
        spent += 2 * (costs.product_bytes(environment, "float64", flops) + 16 * held)
    return costs.pays(environment, saved, spent)


def _forms(cutter: Cutter, roots: list[Linear]) -> dict[int, _Form]:
    graph, forms = cutter.graph, {root.node: _product(cutter.graph, root, None) for root in roots}
    waiting = {user for i in forms for user in cutter.users[i]}
    while waiting:
        waiting.remove(number := min(waiting))
        known = [i for i in graph.nodes[number].reads() if i in forms]
        if linear := _layer(cutter, number):
            found: tuple[int, _Form] | None = number, _product(graph, linear, forms[linear.left])
        else:
            found = _step(cutter, forms, number, known)
        if found is None:
            continue
        result, form = graph.tensor(found[0]), found[1]
        if result.dtype == graph.tensor(roots[0].node).dtype and result.shape[-1:] == (form.columns,):
            forms[found[0]] = form
            waiting.update(cutter.users[found[0]])
    return forms


def _product(graph: Graph, linear: Linear, parent: _Form | None) -> _Form:
    n, left = linear.node, linear.left
    lines = [f"m{n} = {linear.alpha!r}{'' if parent else ' * lift'} * {variable(graph, linear.right)}.double().T"]
    lines.append(f"m{n}, b{n} = m{n} @ m{left}, m{n} @ b{left}" if parent else f"b{n} = m{n}.new_zeros(len(m{n}))")
    lines += [] if linear.bias is None else [f"b{n} = b{n} + {linear.beta!r} * {vector(graph, linear.bias)}"]
    biased = linear.bias is not None or bool(parent and parent.biased)
    return _Form(graph.tensor(n).shape[1], (left,) if parent else (), tuple(lines), biased, bool(parent))


def _step(cutter: Cutter, forms: dict[int, _Form], n: int, known: list[int]) -> tuple[int, _Form] | None:
    graph, value = cutter.graph, known[0]
    node, form, shape = graph.nodes[n], forms[value], graph.tensor(value).shape
    columns, biased, sums = form.columns, form.biased, True
    if len(known) == 2 and node.op in ("aten.add.Tensor", "aten.sub.Tensor"):
        other, alpha = forms[known[1]], node.kwargs.get("alpha", 1)
        if graph.tensor(known[1]).shape != shape:
            return None
        factor = f"{'+' if node.name == 'add' else '-'} {literal(graph, alpha)}"
        lines, biased = [f"{x}{n} = {x}{value} {factor} * {x}{known[1]}" for x in "mb"], biased or other.biased
    elif node.op in POOLS and _pools_features(graph, n, value):
        columns, lines = graph.tensor(n).shape[-1], _pooled(graph, n, value)
    elif found := channelwise(cutter, n, value, len(shape) - 1):
        n, terms = found
        lines = [f"m{n}, b{n} = m{value}, b{value}", *(term.statement(f"m{n}", f"b{n}") for term in terms)]
        biased, sums = biased or any(term.op == "+" for term in terms), form.sums
    else:
        return None
    return n, _Form(columns, tuple(known), tuple(lines), biased, sums)


def _pools_features(graph: Graph, number: int, value: int) -> bool:
    """Whether a pool is one-dimensional, along the last dimension."""
    node = graph.nodes[number]
    if POOLS[node.op] != 2 or graph.tensor(number).shape[:-1] != graph.tensor(value).shape[:-1]:
        return False
    return "adaptive" in node.op or [each[0] for each in pool_settings(node)] == [1, 1, 0]


def _pooled(graph: Graph, n: int, value: int) -> list[str]:
    node = graph.nodes[n]
    settings = [f"[1, {graph.tensor(n).shape[-1]}]" if "adaptive" in node.op else literal(graph, node.args[1])]
    settings += [f"{name}={literal(graph, arg)}" for name, arg in node.kwargs.items()]
    call = f"torch.ops.{node.op}({{}}, {', '.join(settings)})"
    return [
        f"m{n} = {call.format(f'm{value}.T[:, None]')}[:, 0].T",
        f"b{n} = {call.format(f'b{value}[None, None]')}[0, 0]",
    ]


def _members(forms: dict[int, _Form], last: int) -> set[int]:
    found, todo = set(), [last]
    while todo:
        if (number := todo.pop()) not in found:
            found.add(number)
            todo += forms[number].parents
    return found


def _saved(graph: Graph, forms: dict[int, _Form], root: Linear, last: int) -> int:
    """The multiplications saved on each row."""
    before = sum(graph.tensor(x.right).numel for i in _members(forms, last) if (x := as_linear(graph, i)))
    return before - forms[last].columns * graph.tensor(root.left).shape[1]


def _is_stored(cutter: Cutter, number: int) -> bool:
    """Whether only library calls and the graph's caller read it."""
    users = [(user, cutter.graph.nodes[user]) for user in cutter.users[number]]
    return all(_is_stored(cutter, i) if node.kind == "view" else node.name in LIBRARY_CALLS for i, node in users)


def _write(region: Graph, environment: Environment) -> tuple[Rewrite, int]:
    cutter, last = Cutter(region), region.outputs[0]
    roots = _roots(cutter)[0]
    forms, x = _forms(cutter, roots), region.tensor(roots[0].left)
    prepare = source.replay(region, sorted(cutter.weight_only))
    merging = [line for i in sorted(_members(forms, last)) for line in forms[i].lines]
    if forms[last].sums:
        prepare += ["lift = limits(1.0)", *merging, f"mixed = m{last}.isnan().contiguous()"]
    prepare += ["lift = 1.0", *merging]
    prepare.append(f"weight = m{last}.to(torch.{x.dtype}).clone(memory_format=torch.contiguous_format)")
    prepare.append(f"bias = b{last}.to(torch.{x.dtype}).contiguous()")
    *views, origin = reshapes(region, roots[0].left)
    before = [f"x = {variable(region, origin)}" + (f".view(-1, {x.shape[1]})" if views else "")]
    names = op_names(region, sorted(set(range(len(region.nodes))) - cutter.weight_only))
    summary = f"{', '.join(names)} as one {x.shape[0]}x{x.shape[1]} @ {x.shape[1]}x{forms[last].columns}"
    inner, after = remainder.linear(x, forms[last].columns, forms[last].biased), [reshaped_to(region.tensor(last))]
    kept, spoils = [], None
    if forms[last].sums:
        kept, spoils = ["mixed"], infinities.spoil_file(environment)
        after.insert(0, "y = spoiled_product(y, x, mixed)")
    return Rewrite(region, summary, prepare, kept, before, inner, after, spoils), _saved(region, forms, roots[0], last)
