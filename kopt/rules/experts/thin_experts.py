"""A mixture of experts on a few tokens, as in decoding, which reads only the experts that they chose."""

from collections.abc import Iterator

from kopt.graph.ir import Tensor
from kopt.graph.open_sizes import varies
from kopt.rules import chains, emitter
from kopt.rules.draft import Call, Draft, Role
from kopt.rules.experts.mixture import Mixture, Product, between, mixtures
from kopt.rules.experts.router import Router, router_of
from kopt.rules.hardware import Gpu, tilings
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.pointwise import only_moves
from kopt.rules.shapes import any_first, power_of_two

_MOST_TOKENS, _MOST_CHOSEN = 32, 16
_MOST_EXPERTS = 1024  # whose logits a warp holds
_MOST_COLUMNS, _MOST_SPAN = 2**16 - 1, 2**31  # of one expert's weight, for the grid and for 32-bit offsets
# By pair, an expert is read for each token that chose it. That is allowed while about one read in eight is a repeat.
_MOST_TOKENS_BY_PAIR, _MOST_EXPERTS_TAKEN = 4, 1 / 4
_FEW_PAIRS = 16  # whose programs are so few that each needs a deep pipeline


def thin_experts(graph: RuleGraph) -> Iterator[Draft]:
    for mixture in mixtures(graph):
        if not _is_in_reach(graph, mixture):
            continue
        by_pair = _goes_by_pair(graph, mixture)
        end = _end_of_epilogue(graph, mixture) if by_pair else mixture.result
        # The kernel breaks ties as torch's CUDA kernel does. Elsewhere torch has other orders, so it keeps the choice.
        router = router_of(graph, mixture) if graph.environment.arch.startswith("sm_") else None
        for taken in dict.fromkeys((router, None)):
            starts = [*mixture.starts, *([taken.start] if taken else [])]
            if region := graph.region(between(graph, starts, end), [end]):
                draft = _draft(region, mixture, taken, by_pair)
                draft.displaces = {Role.PRODUCT: (mixture.up.node, mixture.down.node)}
                yield draft
                break


def _weight(graph: RuleGraph, product: Product) -> Tensor:
    """As [E, N, K]."""
    tensor, order = graph.tensor(product.weight), (0, 2, 1) if product.turned else (0, 1, 2)
    shape, stride = (tuple(sizes[i] for i in order) for sizes in (tensor.shape, tensor.stride))
    return Tensor(shape, stride, tensor.dtype, tensor.device)


def _sizes(graph: RuleGraph, mixture: Mixture) -> tuple[int, int, int]:
    """The tokens, the experts that each takes, and all the experts."""
    tokens, top, _ = graph.tensor(graph.operand(mixture.total)).shape
    return tokens, top, graph.tensor(mixture.up.weight).shape[0]


def _is_in_reach(graph: RuleGraph, mixture: Mixture) -> bool:
    """A weight that the graph computes would have to be made for every expert."""
    tokens, top, count = _sizes(graph, mixture)
    for product in (mixture.up, mixture.down):
        weight = _weight(graph, product)
        span = sum(size * step for size, step in zip(weight.shape[1:], weight.stride[1:], strict=True))
        stored = graph.nodes[graph.base(product.weight)].is_input and not varies(weight.shape, weight.stride)
        if not stored or weight.shape[1] > _MOST_COLUMNS or span >= _MOST_SPAN:
            return False
    return tokens <= _MOST_TOKENS and top <= _MOST_CHOSEN and 1 < count <= _MOST_EXPERTS


def _goes_by_pair(graph: RuleGraph, mixture: Mixture) -> bool:
    tokens, top, count = _sizes(graph, mixture)
    in_rows = all(_weight(graph, product).stride[2] == 1 for product in (mixture.up, mixture.down))
    return in_rows and tokens <= _MOST_TOKENS_BY_PAIR and (tokens - 1) * top <= _MOST_EXPERTS_TAKEN * count


def _end_of_epilogue(graph: RuleGraph, mixture: Mixture) -> int:
    """A value that only the chain reads, such as a shared expert's, is left to take the chain as its own epilogue."""
    chain = chains.after(graph, [mixture.result])
    while chain and only_moves(graph, chain[-1]):  # such as the cast with which a norm begins
        chain.pop()
    operands = {read for i in chain for read in graph.nodes[i].reads()} - {*chain, mixture.result} - graph.weight_only
    rival = any(graph.only_user(i) is not None and not graph.nodes[i].is_input for i in operands)
    return chain[-1] if chain and not rival else mixture.result


def _configs(tokens: int, top: int, weight: Tensor, by_pair: bool, gpu: Gpu) -> list[dict[str, int]]:
    """Several programs fit a multiprocessor, so that one streams weights while another starts."""
    found = tilings("VALUES WARPS", (16384, 4), (8192, 4), (16384, 8))
    if not by_pair:
        pairs, bm, narrow = tokens * top, max(16, power_of_two(tokens)), 1 + (weight.dtype == "float32")
        blocks = [(64, 128, 3), (128, 64, 4), (64, 128, 5) if pairs < _FEW_PAIRS else (64, 64, 4)]
        rows = ((pairs < weight.shape[0], bm, bn, bk // narrow, 4, stages) for bn, bk, stages in blocks)
        found = tilings("SPARSE BM BN BK WARPS STAGES", *rows)
    chained = [config | {"PDL": 1} for config in found if gpu.arch >= 90]
    return chained + [config | {"PDL": 0} for config in (found[-1:] if chained else found)]


def _draft(region: Region, mixture: Mixture, router: Router | None, by_pair: bool) -> Draft:
    """`mixture` and `router` go by the numbers of the whole graph."""
    read: list[int] = []

    def name(number: int) -> str:
        read.append(region.inner(number))
        return region.variable(read[-1])

    weight, (result,) = region.tensor(region.inner(mixture.up.weight)), region.results
    tokens, top, width = region.tensor(region.operand(region.inner(mixture.total))).shape
    count, hidden, inner = weight.shape[0], weight.shape[2 - mixture.up.turned], region.inner(mixture.down.left)
    arguments = [f"{name(mixture.x)}.reshape(-1, {hidden}).contiguous()"]
    for product in (mixture.up, mixture.down):
        arguments.append(name(product.weight) + ".mT" * product.turned)
        arguments.append("None" if product.bias is None else f"{name(product.bias)}.contiguous()")
    arguments += [repr(mixture.gate), "chosen", "shares", f"torch.{region.tensor(result).dtype}"]
    parts = list(map(region.inner, mixture.parts))
    hooks = [emitter.emit(region, "prologue", parts, inner, [region.tensor(inner).numel])]
    if by_pair:
        hooks.append(emitter.emit(region, "epilogue", [region.inner(mixture.total)], result, [tokens, width]))
        arguments.append(hooks[-1].arguments)
    if router is None:
        chosen, shares = (f"{name(i)}.reshape(-1, {top}).contiguous()" for i in (mixture.chosen, mixture.shares))
        routing = [f"chosen, shares = {chosen}, {shares}"]
    else:
        options = [str(router.among_all), repr(router.scale)]
        call = f"unrouted(logits, {top})" if by_pair else f"routed(logits, {top}, {', '.join(options)})"
        routing = [f"logits = {name(router.logits)}.reshape(-1, {count}).contiguous()", f"chosen, shares = {call}"]
        arguments += ["logits", *options] * by_pair
    method = "by_pair" if by_pair else "by_expert"
    return Draft(
        region,
        f"the products of each token's {top} experts{', with their choice' * bool(router)}, reading no others",
        kernels=[f"experts.kernels.{method}", *["experts.kernels.routing"] * bool(router)],
        hooks=hooks,
        configs=_configs(tokens, top, weight, by_pair, region.gpu),
        run=[
            region.replay(read),
            *routing,
            Call(method, [*arguments, "**config"], "out"),
            f"return out.view({any_first(region.tensor(result).shape)})",
        ],
    )
