"""An LSTM, GRU or RNN whose weights fit on the chip, with all of its steps in one launch."""

from collections.abc import Iterator

from msgspec import Struct

from kopt.graph.ir import RECURRENT, Arg, Ref
from kopt.rules.draft import Draft
from kopt.rules.hardware import Gpu
from kopt.rules.matching import Region, RuleGraph
from kopt.rules.patterns import Op, Value
from kopt.rules.recurrent import residence

_LAYERS = Op(RECURRENT, Value("x", lambda graph, x: residence.takes(graph.tensor(x))))
_WIDEST_STACKED = 256


class _Layers(Struct, frozen=True):
    cell: str
    states: tuple[int, ...]
    weights: tuple[int, ...]
    count: int
    directions: int
    steps: int
    batch: int
    width: int


def resident_rnn(graph: RuleGraph) -> Iterator[Draft]:
    for match in _LAYERS.find(graph) if graph.gpu.arch >= 80 else ():
        layers = _read(graph, match.root)
        projects = graph.tensor(layers.states[0]).shape != graph.tensor(layers.states[-1]).shape
        usual = not projects and graph.are_weights(*layers.weights) and layers.steps >= residence.FEWEST_STEPS
        fits = residence.fits(graph.gpu, layers.cell, layers.batch, layers.width, layers.directions)
        if usual and fits and (region := graph.region([match.root])):
            yield _draft(region, region.inner(match.root))


def _read(graph: RuleGraph, number: int) -> _Layers:
    node = graph.nodes[number]
    states, weights = map(_numbers, node.args[1:3])
    (steps, batch, _), (lanes, _, width) = (graph.tensor(i).shape for i in (next(node.reads()), states[0]))
    directions = 2 if node.args[7] else 1
    return _Layers(node.name, states, weights, lanes // directions, directions, steps, batch, width)


def _numbers(arg: Arg) -> tuple[int, ...]:
    return tuple(atom.node for atom in (arg if isinstance(arg, tuple) else (arg,)) if isinstance(atom, Ref))


def _draft(region: Region, number: int) -> Draft:
    layers, weights = _read(region, number), region.literal(region.nodes[number].args[2])
    stacked, data = _stacks(layers, region.gpu), (region.operand(number), layers.states[0], layers.states[-1])
    names = ["matrices", "hi", "lo", "scales", "biases", *(f"up{i}" for i in range(1 if stacked else layers.count))]
    packed, settings = ", ".join(names), f'"{layers.cell}", {layers.count}, {layers.directions}, {stacked}'
    kind = f"{'bidirectional ' * (layers.directions - 1)}{layers.cell.partition('_')[0].upper()}"
    launches = "one launch" if stacked or layers.count == 1 else "a launch for each layer"
    return Draft(
        region,
        f"{layers.count}-layer {kind} of {layers.width} units, with {layers.steps} steps in {launches}",
        kernels=["recurrent.kernels.recurrence"],
        configs=residence.configs(region),
        prepare=[region.replay(layers.weights), f"{packed} = pack_layers({weights}, {settings})"],
        prepared=names,
        run=[
            region.replay(data),
            f'results = recur({region.variables(data)}, ({packed}), "{layers.cell}", {layers.directions}, **config)',
            f"return {', '.join(f'results[{region.nodes[i].args[1]}]' for i in region.outputs)}",
        ],
    )


def _stacks(layers: _Layers, gpu: Gpu) -> bool:
    """Whether all layers can run at once. That takes two matrices a program, and a multiprocessor for each."""
    widest, room = (most if gpu.like_hopper else most // 2 for most in (_WIDEST_STACKED, gpu.multiprocessors))
    fits = layers.width <= widest and residence.programs(layers.cell, layers.batch, layers.width, layers.count) <= room
    return layers.count > 1 and layers.directions == 1 and fits
