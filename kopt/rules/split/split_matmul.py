"""float32 mm, addmm and bmm on float16 tensor cores, at float32's accuracy."""

import math
from collections.abc import Iterator

from kopt.bundle.schema import Environment
from kopt.graph.ir import Graph, Tensor
from kopt.graph.printing import variable
from kopt.graph.regions import Cutter, extract
from kopt.rules import source
from kopt.rules.linear import RESHAPES, Linear, as_linear, only_user
from kopt.rules.proposal import Proposal

# Row numbers are 32-bit in the kernel and in TMA. Offsets are 64-bit.
_MOST_ROWS = 2**31 - 256
_KEYWORDS = ("BM", "BN", "BK", "TMA", "WARPS", "STAGES")
_HOPPER_SMS = 132


def propose(cutter: Cutter, environment: Environment) -> Iterator[Proposal]:
    arch = int(environment.arch.removeprefix("sm_")) if environment.arch.startswith("sm_") else 90
    if environment.precision["matmul"] != "ieee" or arch < 80:
        return
    graph = cutter.graph
    for number in range(len(graph.nodes)):
        linear = as_linear(graph, number)
        if linear is None or number in cutter.weight_only or not _supported(graph, linear):
            continue
        copies = [i for operand in (linear.left, linear.right) for i in _copy_chain(cutter, operand, number)]
        if site := cutter.cut([number, *copies]):
            text, summary = _write(extract(graph, site), arch)
            yield Proposal("split_matmul", site, text, summary, uses_triton=True)


def configs(batch: int, m: int, n: int, k: int, arch: int) -> list[dict[str, int]]:
    """Tilings to try, the likeliest first. The last needs neither TMA nor over 99 KB of shared memory."""
    portable = (128, 64, 32, False, 8, 3) if m > 64 else (64, 64, 32, False, 4, 3)
    wide = (128, 128, 64, True, 8, 3)
    paired = (64, 128, 32, True, 4, 3)  # two programs fit one multiprocessor, and hide each other's stores
    small = (64, 64, 64, True, 4, 3)
    if not 90 <= arch < 120:
        chosen = [portable]
    elif min(m, n) <= 64 or batch * math.ceil(m / 128) * math.ceil(n / 128) < _HOPPER_SMS:
        chosen = [small, paired, portable]
    else:
        chosen = [wide if k > 128 else paired, portable]
    return [dict(zip(_KEYWORDS, values, strict=True)) for values in chosen]


def _supported(graph: Graph, linear: Linear) -> bool:
    batch, m, n, k = linear.sizes(graph)
    tensors = [graph.tensor(i) for i in (linear.node, *graph.nodes[linear.node].reads())]
    return all(x.dtype == "float32" for x in tensors) and min(batch, m, n, k) > 0 and batch * max(m, n) < _MOST_ROWS


def _before_copy(graph: Graph, operand: int) -> int:
    """The strided tensor that was copied only to merge its batch dimensions into this operand, else the operand."""
    node = graph.nodes[operand]
    if node.op in RESHAPES and len(graph.tensor(operand).shape) == 3:
        copy = next(node.reads())
        if graph.nodes[copy].name == "clone" and graph.tensor(copy).shape[-2:] == graph.tensor(operand).shape[-2:]:
            return next(graph.nodes[copy].reads())
    return operand


def _copy_chain(cutter: Cutter, operand: int, user: int) -> list[int]:
    """The reshape, clone and expand that serve only to make this operand. The split pass reads past them."""
    graph, chain = cutter.graph, []
    strided = _before_copy(graph, operand)
    if strided != operand:
        copy = next(graph.nodes[operand].reads())
        if only_user(cutter, operand) != user or only_user(cutter, copy) != operand:
            return []
        chain = [operand, copy]
    elif graph.nodes[operand].op in RESHAPES and graph.nodes[next(graph.nodes[operand].reads())].name == "expand":
        chain, strided = [operand], next(graph.nodes[operand].reads())
    return [*chain, strided] if graph.nodes[strided].name == "expand" else chain


def _rows_in_order(tensor: Tensor, k_axis: int) -> bool:
    """Whether the rows along `k_axis` lie one after another. Inductor splits any other layout in several passes."""
    axes = list(zip(tensor.shape, tensor.stride, strict=True))
    axes.append(axes.pop(k_axis))
    steps = [step for size, step in axes if size > 1]
    return steps[-1] == 1 and steps == sorted(steps, reverse=True)


def _write(region: Graph, arch: int) -> tuple[str, str]:
    linear = as_linear(region, region.outputs[0])
    assert linear is not None
    batch, m, n, k = linear.sizes(region)
    weight_only = region.weight_only()
    left, right = _before_copy(region, linear.left), _before_copy(region, linear.right)
    needed = [left, right] if linear.bias is None else [left, right, linear.bias]
    prepare = source.replay(region, [i for i in needed if i in weight_only])
    run = source.replay(region, [i for i in needed if i not in weight_only])
    prepared, arguments = [], []
    for name, number, k_axis in (("a", left, -1), ("b", right, -2)):
        rows = variable(region, number) + ("" if k_axis == -1 else ".mT")
        if number in weight_only:
            halves = [f"{name}_hi", f"{name}_lo", f"{name}_roots"]
            prepare.append(f"{', '.join(halves)} = split({rows})")
            prepared += halves
            arguments.append(f"({', '.join(halves)})")
        else:
            fusible = k % 32 == 0 and _rows_in_order(region.tensor(number), k_axis)
            arguments.append(f"{'split_fused' if fusible else 'split'}({rows})")
    arguments += [str((batch, m, n)), f"alpha={float(linear.alpha)}"]
    if linear.bias is not None:
        arguments.append(f"bias={variable(region, linear.bias)}, beta={float(linear.beta)}")
        prepared += [variable(region, linear.bias)] if linear.bias in weight_only else []
    run.append(f"out = multiply({', '.join(arguments)}, **tiling)")
    run.append(f"return out.view{region.tensor(linear.node).shape}")
    tilings = "".join(f"    {config},\n" for config in configs(batch, m, n, k, arch)).replace("'", '"')
    parts = [f"CONFIGS = [\n{tilings}]", *source.entry_points(region, prepare, prepared, run, ["**tiling"])]
    sizes = f"{m}x{k} @ {k}x{n}" + (f", batch {batch}," if batch > 1 else "")
    summary = f"float32 {sizes} as three float16 products on tensor cores"
    return source.module(f"{summary}.", parts, kernels=("halves", "product")), summary
