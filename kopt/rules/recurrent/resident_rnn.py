"""An LSTM, GRU or RNN whose weights fit on the chip, with all of its steps in one launch."""

from collections.abc import Iterator

from msgspec import Struct

from kopt.bundle.schema import Environment
from kopt.graph.ir import RECURRENT, Arg, Graph, Ref
from kopt.graph.printing import literal, variable
from kopt.graph.regions import Cutter, extract
from kopt.rules import source
from kopt.rules.hardware import Gpu, gpu_of
from kopt.rules.proposal import Proposal
from kopt.rules.recurrent import residence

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


def propose(cutter: Cutter, environment: Environment) -> Iterator[Proposal]:
    graph, gpu = cutter.graph, gpu_of(environment)
    for number, node in enumerate(graph.nodes):
        if node.op not in RECURRENT or gpu.arch < 80:
            continue
        layers, x = _read(graph, number), graph.tensor(next(node.reads()))
        projects = graph.tensor(layers.states[0]).shape != graph.tensor(layers.states[-1]).shape
        usual = residence.takes(x) and not projects
        fits = residence.fits(gpu, layers.cell, layers.batch, layers.width, layers.directions)
        known = cutter.weight_only.issuperset(layers.weights)
        if usual and fits and known and layers.steps >= residence.FEWEST_STEPS and (site := cutter.cut([number])):
            text, summary = _write(extract(graph, site), gpu, environment.device == "cuda")
            yield Proposal("resident_rnn", site, text, summary, uses_triton=True)


def _read(graph: Graph, number: int) -> _Layers:
    node = graph.nodes[number]
    states, weights = map(_numbers, node.args[1:3])
    (steps, batch, _), (lanes, _, width) = (graph.tensor(i).shape for i in (next(node.reads()), states[0]))
    directions = 2 if node.args[7] else 1
    return _Layers(node.name, states, weights, lanes // directions, directions, steps, batch, width)


def _numbers(arg: Arg) -> tuple[int, ...]:
    return tuple(atom.node for atom in (arg if isinstance(arg, tuple) else (arg,)) if isinstance(atom, Ref))


def _write(region: Graph, gpu: Gpu, on_gpu: bool) -> tuple[str, str]:
    number = max(i for i, node in enumerate(region.nodes) if node.op in RECURRENT)  # others depend on weights alone
    layers, node = _read(region, number), region.nodes[number]
    stacked = _stacks(layers, gpu)
    packed = ["matrices", "hi", "lo", "scales", "biases", *(f"up{i}" for i in range(1 if stacked else layers.count))]
    settings = f'"{layers.cell}", {layers.count}, {layers.directions}, {stacked}'
    prepare = source.replay(region, layers.weights)
    prepare.append(f"{', '.join(packed)} = pack_layers({literal(region, node.args[2])}, {settings})")
    data = next(node.reads()), layers.states[0], layers.states[-1]
    given = f'{", ".join(variable(region, i) for i in data)}, ({", ".join(packed)}), "{layers.cell}"'
    run = [*source.replay(region, data), f"results = recur({given}, {layers.directions}, **tiling)"]
    run.append(f"return {', '.join(f'results[{region.nodes[i].args[1]}]' for i in region.outputs)}")
    parts = [residence.configs(on_gpu), *source.entry_points(region, prepare, packed, run, ["**tiling"])]
    kind = f"{'bidirectional ' * (layers.directions - 1)}{layers.cell.partition('_')[0].upper()}"
    launches = "one launch" if stacked or layers.count == 1 else "a launch for each layer"
    summary = f"{layers.count}-layer {kind} of {layers.width} units, with {layers.steps} steps in {launches}"
    return source.module(f"{summary}.", parts, ["recurrence"]), summary


def _stacks(layers: _Layers, gpu: Gpu) -> bool:
    """Whether all layers can run at once. That takes two matrices a program, and a multiprocessor for each."""
    widest, room = (most if gpu.like_hopper else most // 2 for most in (_WIDEST_STACKED, gpu.multiprocessors))
    fits = layers.width <= widest and residence.programs(layers.cell, layers.batch, layers.width, layers.count) <= room
    return layers.count > 1 and layers.directions == 1 and fits
