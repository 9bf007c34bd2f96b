"""Where float64 would be too slow or too large, it covers some slices of the leading dimension."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kopt._torch.serving.ops import OpOverload, tree_leaves
from kopt.capture.dispatch_mode import EagerDispatchMode
from kopt.gates.numerics.measure import RHO, where
from kopt.gates.numerics.yardstick import Reference, flat
from kopt.graph import tensors
from kopt.graph.ir import Graph
from kopt.graph.printing import op_names

Run = Callable[[Sequence[Tensor]], list[Tensor]]

# Rough float64 rates, as (FLOPs, values written) a second. They decide how much is checked and are never reported;
# a timer would make the verdict depend on the machine's load.
_CPU, _GPU, _GPU_WITHOUT_FLOAT64 = (2e10, 1e8), (3e13, 8e10), (5e11, 2e10)
_FLOAT64_GPUS = ((8, 0), (9, 0), (10, 0))
_CONVOLUTION_SLOWDOWN = 8
_LIVE_COPIES = 6  # float64 tensors of the largest size that a reference holds at once
_CPU_MEMORY = 16 * 2**30
_SAMPLE = 2**20


def device_memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else _CPU_MEMORY


class Meter(EagerDispatchMode):
    """Counts the work of an eager run, to estimate that of a float64 run."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.flops = 0
        self.values = sum(tensor.numel() for tensor in inputs)
        self.largest = max((tensors.distinct(tensor).numel() for tensor in inputs), default=0)

    def call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if isinstance(op, OpOverload) and not op.is_view and op is not torch.ops.aten._unsafe_view.default:
            sizes = [x.numel() for x in tree_leaves(result) if isinstance(x, Tensor)]
            self.values += sum(sizes)
            self.largest = max([self.largest, *sizes])
            self.flops += _flops(op.overloadpacket.__name__, args, result)
        return result

    def share(self, device: torch.device, seconds: float) -> float:
        """The part of the rows that a float64 run can cover in this time, and in a quarter of the memory."""
        rates = _CPU
        if device.type == "cuda":
            rates = _GPU if torch.cuda.get_device_capability(device) in _FLOAT64_GPUS else _GPU_WITHOUT_FLOAT64
        load = (self.flops / rates[0] + self.values / rates[1]) / seconds
        # Half of the rows would save too little time to be worth the lost coverage.
        return 1 / max(load if load > 2 else 1, 4 * self.memory(device))

    def memory(self, device: torch.device) -> float:
        """The part of the memory that a whole float64 reference would take."""
        return self.largest * 8 * _LIVE_COPIES / device_memory(device)


def _flops(name: str, args: Sequence[Any], result: Any) -> int:
    if name in ("mm", "bmm", "addmm", "baddbmm"):
        return 2 * result.numel() * args[0 if name in ("mm", "bmm") else 1].shape[-1]
    if name == "convolution":
        transposed = args[6]
        return 2 * (args[0] if transposed else result).numel() * math.prod(args[1].shape[1:]) * _CONVOLUTION_SLOWDOWN
    return 4 * args[0].numel() * args[1].shape[-2] if name.startswith("_scaled_dot_product") else 0


@dataclass(frozen=True)
class Slicing:
    """`count` of the `size` rows along these inputs' `axis`, and the dimension of each output that follows them."""

    size: int
    count: int
    inputs: tuple[int, ...]
    dims: tuple[int | None, ...] = ()
    axis: int = 0

    def rows(self, seed: int) -> Tensor:
        """The first, the last, and others that differ from draw to draw."""
        inner = 1 + torch.randperm(self.size - 2, generator=tensors.generator(seed))[: self.count - 2]
        return torch.cat([torch.tensor([0]), inner.sort().values, torch.tensor([self.size - 1])])

    def of_inputs(self, inputs: Sequence[Tensor], rows: Tensor) -> list[Tensor]:
        before: list[Any] = [slice(None)] * self.axis
        return [x[(*before, rows.to(x.device))] if i in self.inputs else x for i, x in enumerate(inputs)]

    def of_outputs(self, outputs: Sequence[Tensor], rows: Tensor) -> list[Tensor]:
        return [x if dim is None else _take(x, dim, self.size, rows) for x, dim in zip(outputs, self.dims, strict=True)]


def axis_of(region: Graph, memory: float) -> int | None:
    """Along which slices may be tried, if any. `memory` is what `Meter.memory` gives."""
    ops, shapes = op_names(region, range(len(region.nodes))), [region.tensor(i).shape for i in region.inputs]
    # An instance norm is traced as a batch norm of one sample, with a channel for each instance.
    instances = len(ops) == len(shapes) == 1 and "batch_norm" in ops[0] and shapes[0][0] == 1
    if region.launches:  # a launch's grid is for all the rows
        return None
    if (instances or "native_group_norm" in ops) and memory <= 1 / 2:
        return None
    return 1 if instances else 0


def find(
    inputs: Sequence[Tensor], data: int, outputs: Sequence[Tensor], exact: Run, share: float, axis: int = 0
) -> Slicing | None:
    """A slicing of the first `data` inputs under which rows are independent, if there is one."""
    for chosen in _choices(inputs[:data], axis):
        size = inputs[chosen[0]].shape[axis]
        count = max(2, min(int(size * share), size // 2))
        try:
            slicing = _confirm(Slicing(size, count, chosen, axis=axis), inputs, outputs, exact)
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except Exception:  # noqa: BLE001 (a graph or a user's model may refuse fewer rows in any way)
            continue
        if slicing:
            return slicing
    return None


def _choices(data: Sequence[Tensor], axis: int) -> Iterator[tuple[int, ...]]:
    sizes = {i: x.shape[axis] for i, x in enumerate(data) if x.dim() > axis and x.shape[axis] >= 4}
    large = sorted(sizes, key=lambda i: -data[i].numel())
    together = [tuple(j for j in large if sizes[j] == sizes[i]) for i in large[:2]]
    yield from dict.fromkeys([*together, *((i,) for i in large[:2])])


def _confirm(trial: Slicing, inputs: Sequence[Tensor], outputs: Sequence[Tensor], exact: Run) -> Slicing | None:
    rows = trial.rows(0)
    found = exact(trial.of_inputs(inputs, rows))
    dims: list[int | None] = []
    for part, whole in zip(found, outputs, strict=True):
        cut = [dim for dim, (a, b) in enumerate(zip(part.shape, whole.shape, strict=True)) if a != b]
        if len(cut) > 1 or (cut and part.numel() * trial.size != whole.numel() * trial.count):
            return None
        dims.append(cut[0] if cut else None)
    slicing = replace(trial, dims=tuple(dims))
    if not all(_near(a, b, 0.1) for a, b in zip(found, slicing.of_outputs(outputs, rows), strict=True)):
        return None
    # Rows are independent if they give the same in another place among other rows. Twice, with different rows kept,
    # since a kept row may be the one that decides a maximum over all of them.
    unused = torch.ones(trial.size, dtype=torch.bool).index_fill_(0, rows, False).nonzero().flatten()
    first = torch.arange(max(1, trial.count // 8))
    last = trial.count - 1 - first
    for before, after in ((first, last), (last, first)):
        others = unused[: trial.count].index_copy(0, after, rows[before])
        for a, b, dim in zip(found, exact(trial.of_inputs(inputs, others)), dims, strict=True):
            kept = (a, b) if dim is None else (_take(a, dim, trial.count, before), _take(b, dim, trial.count, after))
            if not _near(*kept, 1e-11):
                return None
    return slicing


def _take(tensor: Tensor, dim: int, size: int, rows: Tensor) -> Tensor:
    return tensor.unflatten(dim, (size, -1)).index_select(dim, rows.to(tensor.device)).flatten(dim, dim + 1)


def _near(a: Tensor, b: Tensor, relative: float) -> bool:
    a, b = flat(a), flat(b)
    if not a.is_floating_point():
        return int((a != b).count_nonzero()) <= relative * a.numel()
    a, b = a.double().nan_to_num(0, 0, 0), b.nan_to_num(0, 0, 0)
    return bool(torch.linalg.vector_norm(a - b) <= relative * torch.linalg.vector_norm(a))


class Rest:
    """A coarse check of a whole output against eager's, for the rows that float64 does not cover."""

    def __init__(self, eager: Tensor, compiled: Tensor) -> None:
        eager = flat(eager)
        self.sample = eager.take(tensors.spots(eager, _SAMPLE))
        self.finite = _finite_rows(eager) & _finite_rows(flat(compiled))

    def fault(self, reference: Reference, output: Tensor, uneven: bool) -> str | None:
        output = flat(output)
        if (wrong := self.finite & ~_finite_rows(output)).any():
            return f"is NaN or infinite where eager's is finite, in the rows that hold {where(wrong)}"
        sample = output.take(tensors.spots(output, _SAMPLE))
        if not output.is_floating_point():
            far = not _near(sample, self.sample, 0.01)
        elif uneven or not reference.peak:
            far = False
        else:
            peak = float(self.sample.nan_to_num(0, 0, 0).abs().max())
            bound = max(RHO**2 * reference.worst * max(1, peak / reference.peak), peak / 100)
            far = float((sample.double() - self.sample).nan_to_num(0, 0, 0).abs().max()) > bound
        return "is far from eager's outside the slices that float64 covered" if far else None


def _finite_rows(output: Tensor) -> Tensor:
    if not output.is_floating_point():
        return output.new_ones(1, dtype=torch.bool)
    return torch.linalg.vector_norm(output, math.inf, dim=-1, keepdim=True).isfinite()
