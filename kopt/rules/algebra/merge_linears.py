"""Linear ops on one input, with the sums, scales and feature pools among them, as one linear op."""

from collections.abc import Iterator

from msgspec import Struct

from kopt.graph.printing import literal, variable
from kopt.rules.algebra import costs, infinities, rewrite
from kopt.rules.algebra.affine import ALL_FLOATS
from kopt.rules.algebra.channels import channelwise, vector
from kopt.rules.algebra.pooling import POOLS, pool_settings
from kopt.rules.algebra.rewrite import Rewrite, reshaped_to
from kopt.rules.draft import Draft
from kopt.rules.linear import LIBRARY_CALLS, Linear, as_linear, reshapes
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.shapes import varies_only_along
from kopt.rules.split.split_matmul import split_matmul


class _Form(Struct, frozen=True):
    """A node's value is x @ m.T + b, for the same rows x throughout. `lines` set m and b, named by node number.

    A root's lines read its weight through `lift`. `sums` says whether an element of m adds up several products.
    """

    columns: int
    parents: tuple[int, ...]
    lines: tuple[str, ...]
    biased: bool
    sums: bool


def merge_linears(graph: RuleGraph) -> Iterator[Draft]:
    taken: set[int] = set()
    for roots in _roots(graph):
        region = next(_regions(graph, [root for root in roots if root.node not in taken]), None)
        if region is None:
            continue
        taken.update(region.site.nodes)
        merged, saved = _rewrite(region)
        part = next(merged.parts([split_matmul]), None) if graph.environment.device == "cuda" else None
        if part is None:
            yield merged.plain()
        elif saved:  # the split kernel applies scales and offsets itself
            yield merged.around(part)


def _roots(graph: RuleGraph) -> list[list[Linear]]:
    """The linear ops, grouped by the rows that they read."""
    groups: dict[tuple[int, tuple[int, ...]], list[Linear]] = {}
    for linear in filter(None, (_layer(graph, number) for number in range(len(graph.nodes)))):
        groups.setdefault((reshapes(graph, linear.left)[-1], graph.tensor(linear.left).shape), []).append(linear)
    return list(groups.values())


def _layer(graph: RuleGraph, number: int) -> Linear | None:
    """A product of data and weights, with at most one bias for each column."""
    linear = as_linear(graph, number)
    if linear is None or number in graph.weight_only or len(graph.tensor(number).shape) > 2:
        return None
    if not graph.are_weights(linear.right, linear.bias):
        return None
    if linear.bias is not None and not varies_only_along(graph.tensor(linear.bias), 2, 1):
        return None
    return linear if graph.tensor(number).dtype in ALL_FLOATS and 0 not in linear.sizes(graph) else None


def _regions(graph: RuleGraph, roots: list[Linear]) -> Iterator[Region]:
    """Those that save arithmetic, the most first; or else a pass that Inductor has no other kernel to fuse with."""
    forms = _forms(graph, roots)
    for saved, last in sorted(((_saved(graph, forms, roots[0], i), i) for i in forms), reverse=True):
        nodes = _members(forms, last)
        passes = any(graph.nodes[i].kind != "view" and forms[i].parents for i in nodes)
        if saved > 0 or (saved == 0 and passes and _is_stored(graph, last)):
            nodes = nodes.union(*(reshapes(graph, x.left)[:-1] for x in roots if x.node in nodes))
            if (region := graph.region(nodes, [last])) and _pays(graph, forms, roots[0], last):
                yield region


def _pays(graph: RuleGraph, forms: dict[int, _Form], root: Linear, last: int) -> bool:
    """The merged weight is written and read again. A product of two weights is taken twice, in float64."""
    x, members = graph.tensor(root.left), _members(forms, last)
    (rows, k), size = x.shape, graph.tensor(root.right).nbytes / graph.tensor(root.right).numel
    saved = costs.product_bytes(graph.environment, x.dtype, 2 * rows * _saved(graph, forms, root, last))
    saved += sum(2 * graph.tensor(i).nbytes for i in members if graph.nodes[i].kind != "view" and i != last)
    spent = 2 * size * forms[last].columns * k
    for linear in filter(None, (as_linear(graph, i) for i in members if forms[i].parents)):
        inner, columns = graph.tensor(linear.right).shape
        flops, held = 2 * columns * inner * k, columns * inner + inner * k + columns * k
        spent += 2 * (costs.product_bytes(graph.environment, "float64", flops) + 16 * held)
    return costs.pays(graph.environment, saved, spent)


def _forms(graph: RuleGraph, roots: list[Linear]) -> dict[int, _Form]:
    forms = {root.node: _product(graph, root, None) for root in roots}
    waiting = {user for i in forms for user in graph.users[i]}
    while waiting:
        waiting.remove(number := min(waiting))
        known = [i for i in graph.nodes[number].reads() if i in forms]
        if linear := _layer(graph, number):
            found: tuple[int, _Form] | None = number, _product(graph, linear, forms[linear.left])
        else:
            found = _step(graph, forms, number, known)
        if found is None:
            continue
        result, form = graph.tensor(found[0]), found[1]
        if result.dtype == graph.tensor(roots[0].node).dtype and result.shape[-1:] == (form.columns,):
            forms[found[0]] = form
            waiting.update(graph.users[found[0]])
    return forms


def _product(graph: RuleGraph, linear: Linear, parent: _Form | None) -> _Form:
    n, left = linear.node, linear.left
    lines = [f"m{n} = {linear.alpha!r}{'' if parent else ' * lift'} * {variable(graph.graph, linear.right)}.double().T"]
    lines.append(f"m{n}, b{n} = m{n} @ m{left}, m{n} @ b{left}" if parent else f"b{n} = m{n}.new_zeros(len(m{n}))")
    lines += [] if linear.bias is None else [f"b{n} = b{n} + {linear.beta!r} * {vector(graph, linear.bias)}"]
    biased = linear.bias is not None or bool(parent and parent.biased)
    return _Form(graph.tensor(n).shape[1], (left,) if parent else (), tuple(lines), biased, bool(parent))


def _step(graph: RuleGraph, forms: dict[int, _Form], n: int, known: list[int]) -> tuple[int, _Form] | None:
    value = known[0]
    node, form, shape = graph.nodes[n], forms[value], graph.tensor(value).shape
    columns, biased, sums = form.columns, form.biased, True
    if len(known) == 2 and node.op in ("aten.add.Tensor", "aten.sub.Tensor"):
        other, alpha = forms[known[1]], node.kwargs.get("alpha", 1)
        if graph.tensor(known[1]).shape != shape:
            return None
        factor = f"{'+' if node.name == 'add' else '-'} {literal(graph.graph, alpha)}"
        lines, biased = [f"{x}{n} = {x}{value} {factor} * {x}{known[1]}" for x in "mb"], biased or other.biased
    elif node.op in POOLS and _pools_features(graph, n, value):
        columns, lines = graph.tensor(n).shape[-1], _pooled(graph, n, value)
    elif found := channelwise(graph, n, value, len(shape) - 1):
        n, terms = found
        lines = [f"m{n}, b{n} = m{value}, b{value}", *(term.statement(f"m{n}", f"b{n}") for term in terms)]
        biased, sums = biased or any(term.op == "+" for term in terms), form.sums
    else:
        return None
    return n, _Form(columns, tuple(known), tuple(lines), biased, sums)


def _pools_features(graph: RuleGraph, number: int, value: int) -> bool:
    """Whether a pool is one-dimensional, along the last dimension."""
    node = graph.nodes[number]
    if POOLS[node.op] != 2 or graph.tensor(number).shape[:-1] != graph.tensor(value).shape[:-1]:
        return False
    return "adaptive" in node.op or [each[0] for each in pool_settings(node)] == [1, 1, 0]


def _pooled(graph: RuleGraph, n: int, value: int) -> list[str]:
    node = graph.nodes[n]
    settings = [f"[1, {graph.tensor(n).shape[-1]}]" if "adaptive" in node.op else literal(graph.graph, node.args[1])]
    settings += [f"{name}={literal(graph.graph, arg)}" for name, arg in node.kwargs.items()]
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


def _saved(graph: RuleGraph, forms: dict[int, _Form], root: Linear, last: int) -> int:
    """The multiplications saved on each row."""
    before = sum(graph.tensor(x.right).numel for i in _members(forms, last) if (x := as_linear(graph, i)))
    return before - forms[last].columns * graph.tensor(root.left).shape[1]


def _is_stored(graph: RuleGraph, number: int) -> bool:
    """Whether only library calls and the graph's caller read it."""
    users = [(user, graph.nodes[user]) for user in graph.users[number]]
    return all(_is_stored(graph, i) if node.kind == "view" else node.name in LIBRARY_CALLS for i, node in users)


def _rewrite(region: Region) -> tuple[Rewrite, int]:
    """With the multiplications that it saves on each row."""
    last, roots = region.outputs[0], _roots(region)[0]
    forms, x = _forms(region, roots), region.tensor(roots[0].left)
    (rows, k), merged, names = x.shape, forms[last], ", ".join(region.op_names(region.of_data()))
    summary = f"{names} as one {rows}x{k} @ {k}x{merged.columns}"
    draft = Draft(
        region, summary, kernels=rewrite.KERNELS, beats_floor=True, prepare=[region.replay(region.weight_only)]
    )
    merging = [line for i in sorted(_members(forms, last)) for line in forms[i].lines]
    after = [reshaped_to(region.tensor(last))]
    if merged.sums:
        draft.kernels = [*draft.kernels, infinities.kernel_file(region.environment)]
        draft.prepare += ["lift = limits(1.0)", *merging]
        draft.keep("mixed", f"m{last}.isnan().contiguous()")
        after.insert(0, "y = fill_product_nans(y, x, mixed)")
    draft.prepare += ["lift = 1.0", *merging]
    draft.prepare.append(f"weight = m{last}.to(torch.{x.dtype}).clone(memory_format=torch.contiguous_format)")
    draft.prepare.append(f"bias = b{last}.to(torch.{x.dtype}).contiguous()")
    *views, origin = reshapes(region, roots[0].left)
    draft.run.append(f"x = {region.variable(origin)}" + (f".view(-1, {k})" if views else ""))
    return Rewrite(draft, rewrite.linear(x, merged.columns, merged.biased), after), _saved(
        region, forms, roots[0], last
    )
