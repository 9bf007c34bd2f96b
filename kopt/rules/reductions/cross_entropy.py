"""Cross entropy with class indices: a log-softmax that only `nll_loss` reads."""

from collections.abc import Iterator

from kopt.bundle.schema import Environment
from kopt.graph.ir import Ref
from kopt.graph.printing import variable
from kopt.graph.regions import Cutter
from kopt.rules import source
from kopt.rules.hardware import power_of_two, tilings
from kopt.rules.linear import only_user
from kopt.rules.proposal import Proposal
from kopt.rules.reductions.fused import Fused, cut, first_result, large_operand, upstream

# A program takes one row. Inductor holds a shorter one in registers, and splits a few long ones.
_SHORT_ROW = 1024
LEAST_ROWS = 256
_RESULTS = {0: "losses", 1: "(losses.sum() / shares.sum())", 2: "losses.sum()"}  # by ATen's reduction codes


def propose(cutter: Cutter, environment: Environment) -> Iterator[Proposal]:
    graph = cutter.graph
    for number, node in enumerate(graph.nodes):
        if node.op != "aten.nll_loss_forward.default" or (logs := large_operand(cutter, number)) is None:
            continue
        softmax, shape, value = graph.nodes[logs], graph.tensor(logs).shape, first_result(cutter, number)
        if softmax.op != "aten._log_softmax.default" or only_user(cutter, logs) != number or value is None:
            continue
        if len(shape) != 2 or softmax.args[1] not in (1, -1) or shape[0] < LEAST_ROWS or shape[1] <= _SHORT_ROW:
            continue
        operand = next(softmax.reads())
        x, before = upstream(cutter, operand, logs, greedy=True)
        fused = cut(cutter, [*before, logs, number], x, operand, number)
        if fused and (steps := fused.steps(shape)) and steps[1] == 1:
            yield _write(fused, shape)


def _write(fused: Fused, shape: tuple[int, ...]) -> Proposal:
    region, hook = fused.region, fused.prologue(shape)
    _, target, weight, reduction, ignored = region.nodes[fused.value].args
    assert isinstance(target, Ref) and isinstance(reduction, int)
    tables = [arg.node for arg in (target, weight) if isinstance(arg, Ref)]
    share = f"{variable(region, weight.node)}[targets * counted].float()" if isinstance(weight, Ref) else "1.0"
    run = [
        *source.replay(region, tables),
        fused.view(shape),
        f"targets = {variable(region, target.node)}.long()",
        f"counted = targets != {ignored}",
        f"shares = torch.where(counted, {share}, 0.0)",
        f"losses = torch.where(counted, shares * surprise(x, targets, {hook.arguments}, **tiling), 0.0)",
        f"return {_RESULTS[reduction]}.to(torch.{region.tensor(region.outputs[0]).dtype})",
    ]
    block = min(power_of_two(shape[1]), 4096)
    configs = tilings("BLOCK WARPS", (block, 4), (block, 8), (block // 2, 4))
    summary = f"cross entropy over {shape[1]} classes in one pass"
    return fused.proposal("cross_entropy", summary, "entropy", [hook], run, configs)
