"""What the kernel in `kernels/recurrence.py` takes, and its configs."""

import math

from kopt.graph.ir import Tensor
from kopt.rules.hardware import Gpu, tilings
from kopt.rules.matching import RuleGraph
from kopt.rules.pointwise import FLOATS

FEWEST_STEPS = 4
_WIDEST = 512  # a program holds whole rows of the state in registers
_MOST_PROGRAMS = 4  # to a multiprocessor; beyond that, a step has work enough to hide cuDNN's launches
_SAMPLES, _COLUMNS = 16, 64  # in a program
_PATIENCE = 16  # times the steps and 1,024 more: how often a program looks for a state before it gives up


def takes(x: Tensor) -> bool:
    return x.dtype in FLOATS and x.numel > 0


def programs(cell: str, batch: int, width: int, lanes: int = 1) -> int:
    gates = 1 if cell.startswith("rnn") else 4
    return math.ceil(batch / _SAMPLES) * lanes * math.ceil(gates * width / _COLUMNS)


def fits(gpu: Gpu, cell: str, batch: int, width: int, lanes: int = 1) -> bool:
    return width <= _WIDEST and programs(cell, batch, width, lanes) <= _MOST_PROGRAMS * gpu.multiprocessors


def configs(graph: RuleGraph) -> list[dict[str, int]]:
    patience = _PATIENCE if graph.environment.device == "cuda" else 0  # the interpreter runs one program at a time
    return tilings("BN WARPS PATIENCE", (_COLUMNS, 8, patience), (_COLUMNS // 2, 4, patience))
