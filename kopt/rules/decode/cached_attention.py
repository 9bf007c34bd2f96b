"""One token's attention over a static KV cache, with the steps before it and the cache's update."""

from collections.abc import Iterator

from msgspec import Struct

from kopt.graph.ir import Ref
from kopt.graph.open_sizes import varies
from kopt.rules.attention.match import Attention, as_attention
from kopt.rules.attention.operands import broadcast, factors_of
from kopt.rules.decode.head_steps import HeadWriter, steps_before
from kopt.rules.draft import Call, Draft
from kopt.rules.hardware import Gpu, tilings
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.matmul.groups import HALVES
from kopt.rules.patterns import Op, Value
from kopt.rules.shapes import ceil_div, power_of_two

_WIDEST, _MOST_SHARING = 256, 64
_MOST_STEP, _MOST_SLOTS = 2**22, 2**30  # offsets within a block are 32-bit, as are the numbers of slots and programs
_MOST_SPANS, _LONGEST_SPAN = 64, 4096

_FROM_COUNTER = Op("add", Op("aten.arange.default", 1), Value("counter"), keywords={}, commutative=True)
_ADVANCED = Op("add", Value("counter"), 1, keywords={})


class _Update(Struct, frozen=True):
    """`node` is `cache`[B, heads, N, width] with `new` in the slot `index`, which `wraps` if it may be negative."""

    node: int
    cache: int
    index: int
    new: int
    wraps: bool


class _Step(Struct, frozen=True):
    attention: Attention
    keys: _Update
    values: _Update

    @property
    def heads(self) -> tuple[int, int, int]:
        return self.attention.q.node, self.keys.new, self.values.new

    @property
    def width(self) -> int:
        return max(self.attention.sizes[2:])


def cached_attention(graph: RuleGraph) -> Iterator[Draft]:
    for number in graph.of_data() if graph.writes and graph.gpu.arch >= 80 else ():
        if (step := _as_step(graph, number)) and (region := _region(graph, step)):
            own = _as_step(region, region.inner(number))
            if own and region.results == (own.attention.result.node,):
                yield _draft(region, own)


def _as_update(graph: RuleGraph, number: int) -> _Update | None:
    node = graph.nodes[number]
    if node.op not in ("aten.index_copy.default", "aten.index_put.default") or node.kwargs:
        return None
    cache, *indices, new = node.reads()
    tensor, index, wraps = graph.tensor(cache), graph.tensor(indices[0]), node.name == "index_put"
    along_slots = node.args[1] == (None, None, Ref(indices[0])) if wraps else node.args[1] in (2, -2)
    one_slot = index.shape == (1,) and index.dtype in ("int32", "int64") and index.device == tensor.device
    if len(tensor.shape) != 4 or not (along_slots and one_slot) or cache not in graph.writes:
        return None
    fits = graph.tensor(new).shape == (*tensor.shape[:2], 1, tensor.shape[3])
    fits = fits and max(tensor.stride[2:]) < _MOST_STEP and not varies(tensor.stride[2:])
    is_written = graph.graph.new_value(graph.writes[cache]) == number
    return _Update(number, cache, indices[0], new, wraps) if fits and is_written else None


def _as_step(graph: RuleGraph, number: int) -> _Step | None:
    attention = as_attention(graph, number)
    if (
        attention is None
        or "softmax" not in attention.form
        or attention.causal
        or (attention.steps and not attention.cap)
    ):
        return None
    (m, n, d, e), q, mask = attention.sizes, graph.tensor(attention.q.node), attention.mask
    keys, values = _as_update(graph, attention.k.node), _as_update(graph, attention.v.node)
    if not (keys and values and m == 1 and len(q.shape) == 4) or any(x.transposed for x in attention.operands):
        return None
    (batch, heads, *_), caches = q.shape, [graph.tensor(x.cache) for x in (keys, values)]
    kv = caches[0].shape[1]
    if [x.shape for x in caches] != [(batch, kv, n, d), (batch, kv, n, e)] or heads % kv or keys.cache == values.cache:
        return None
    shared = factors_of((batch, kv)) + ((heads // kv, False),) * (heads > kv)
    wanted = [factors_of((batch, heads)), shared, shared]
    if mask:
        own = (1, 1, *graph.tensor(mask.operand.node).shape[:-2])
        if mask.bias or set(own[:-2]) - {1} or own[-2] not in (1, batch) or own[-1] not in (1, heads):
            return None
        wanted.append(broadcast(factors_of(own), own[-2:], (batch, heads)) or ())
    if attention.sink:  # one for each head
        wanted.append(broadcast(factors_of([heads]), (1, heads), (batch, heads)) or ())
    dtypes = {q.dtype, *attention.dtypes, *(x.dtype for x in caches)}
    small = max(d, e) <= _WIDEST and heads // kv <= _MOST_SHARING and batch * kv * n < _MOST_SLOTS
    same_slot = (keys.index, keys.wraps) == (values.index, values.wraps)
    typed = len(dtypes) == 1 and q.dtype in HALVES and 1e-15 < abs(attention.scale) < 1e15
    lined_up = [x.factors for x in attention.operands] == wanted
    return _Step(attention, keys, values) if small and same_slot and typed and lined_up else None


def _region(graph: RuleGraph, step: _Step) -> Region | None:
    """With as much as it can take of the steps before it and of the counter's work."""
    attention, updates = step.attention, (step.keys, step.values)
    core = [attention.node, *attention.inner, *attention.result.passed, *(x.node for x in updates)]
    core += [i for operand in attention.operands for i in operand.passed]
    before = steps_before(graph, core, step.heads, step.width)
    counting: list[int] = []
    if (counter := _counter(graph, step)) is not None and set(core).issuperset(graph.users[step.keys.index]):
        counting.append(step.keys.index)
        if counter in graph.writes:
            advanced = graph.graph.new_value(graph.writes[counter])
            counting += [advanced] if _ADVANCED.at(graph, advanced, counter=counter) else []
    caches = {x.cache for x in updates}
    for nodes in ([*core, *before, *counting], [*core, *before], core):
        if region := graph.region(nodes, writing=True):
            results, written = region.site.outputs[:1], set(region.site.outputs[1:])
            if results == (attention.result.node,) and caches == written - {counter}:
                return region
    return None


def _counter(graph: RuleGraph, step: _Step) -> int | None:
    """The number of tokens so far, if the slot is made from that."""
    match = _FROM_COUNTER.at(graph, step.keys.index)
    if match is None or graph.are_weights(match["counter"]):
        return None
    counter, index = graph.tensor(match["counter"]), graph.tensor(step.keys.index)
    return match["counter"] if (counter.dtype, counter.device) == (index.dtype, index.device) else None


def configs(groups: int, n: int, width: int, skips: bool, gpu: Gpu) -> list[dict[str, int]]:
    """Spans for about two programs on each multiprocessor, and for eight. Each of `groups` has a cache of its own."""
    whole, pdl = max(16, power_of_two(n)), gpu.arch >= 90
    least = max(64, power_of_two(ceil_div(n, _MOST_SPANS)))
    long, short = (
        min(max(power_of_two(ceil_div(groups * n, each * gpu.multiprocessors)), least), whole, _LONGEST_SPAN)
        for each in (2, 8)
    )

    def tiling(span: int, values: int, skip: bool = skips, chained: bool = pdl) -> tuple[int, ...]:
        bn = min(max(values // power_of_two(width), 32), 64, span)
        return int(skip), span, min(power_of_two(ceil_div(n, span) + 1), 128), bn, 2 + (span > 2 * bn), int(chained)

    # Smaller blocks take fewer registers, so that more programs fit on a multiprocessor.
    other = tiling(short if short < long else min(2 * long, whole), 2**12)
    ways = tiling(long, 2**13), other, tiling(long, 2**13, skip=False), tiling(long, 2**13, chained=False)
    return tilings("SKIP SPAN PARTS BN STAGES PDL", *ways)


def _draft(region: Region, step: _Step) -> Draft:
    attention, mask, result = step.attention, step.attention.mask, step.attention.result
    (batch, heads, _, d), (_, kv, n, e) = region.tensor(attention.q.node).shape, region.tensor(step.values.cache).shape
    writer = HeadWriter(region, step.width)
    for part, number in zip(("query", "key", "value"), step.heads, strict=True):
        writer.add(part, number)
    settings: dict[str, object] = {"FORM": attention.form, "SCALE": float(attention.scale)}
    settings |= {"CAP": attention.cap} if attention.cap else {}
    skips = False
    if mask:
        writer.add("mask", mask.operand.node)
        settings |= {"MASK": mask.kind, "FILL": mask.fill, "KEEP": mask.keep}
        by_head = region.tensor(mask.operand.node).shape[-3:-2] not in ((), (1,))
        skips = mask.kind in ("bias", "hide", "add -inf") and not by_head
    counter = _counter(region, step)
    position, hook = step.keys.index if counter is None else counter, writer.hook()
    settings |= {"WRAPS": step.keys.wraps, "COUNTS": position in region.written}
    arguments = [region.variables([step.keys.cache, step.values.cache, position]), heads]
    arguments += [f"torch.{region.tensor(result.node).dtype}", hook.arguments]
    sinks = [attention.sink.node] if attention.sink else []
    arguments += [f"{region.variable(sink)}.flatten().contiguous()" for sink in sinks]
    arguments += [f"{name}={value!r}" for name, value in settings.items()]
    return Draft(
        region,
        f"a token's attention of {batch}x{heads} heads of {d}, with its write to a cache of {n}",
        kernels=["decode.kernels.cached"],
        hooks=[hook],
        configs=configs(int(batch * kv), int(n), step.width, skips, region.gpu),
        run=[
            region.replay([position, *sinks]),
            Call("attend_cached", [*arguments, "**config"], "out"),
            f"return out.view{(*result.batch, 1, e)}.permute{result.permutation}",
        ],
    )
