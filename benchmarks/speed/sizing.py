"""How large a problem is, from one run on meta tensors: no GPU and no memory."""

from typing import Any

import torch
from msgspec import structs
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.speed.schedule import Size
from kopt._torch.building.dispatch import TorchDispatchMode
from kopt._torch.serving.ops import tree_leaves
from kopt._torch.serving.tensors import storage_id
from kopt.capture.spec_loader import load_spec
from kopt.errors import SpecError
from kopt.graph.weights import owned_tensors
from kopt.spec import SpecRef, as_calls

aten = torch.ops.aten
_MOST_OPS = 4000  # a recurrent layer runs step by step on meta tensors, which would take a minute
# For a model that cannot be made on meta tensors.
_UNKNOWN = Size(inputs=2**30, weights=2**30, outputs=2**30, largest=2**31, ops=200, distinct=100)


class _Watch(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, ...]] = []
        self.read: set[int] = set()
        self.largest = 0
        self.pointwise = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten._local_scalar_dense.default and args[0].is_meta:  # .item()
            return 0
        if len(self.calls) > _MOST_OPS:
            raise RuntimeError("too many ops to size")
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            given = _tensors(args)
            self.calls.append((op, *(x.shape for x in given)))
            self.largest = max([self.largest, *(x.nbytes for x in _tensors(result))])
            self.pointwise &= torch.Tag.pointwise in op.tags or all(x.numel() == 1 for x in _tensors(result))
            if op is not aten.embedding.default:  # which reads few of its rows
                self.read.update(map(storage_id, given))
        return result


def measure_size(ref: SpecRef) -> Size:
    args = ref.args | {"device": "meta"} if "device" in ref.args else ref.args
    try:
        with _Watch():
            spec = load_spec(structs.replace(ref, device="meta", args=args), seed=0)
    except SpecError:  # the build will report what is wrong, if anything is
        return _UNKNOWN
    call, watch = as_calls(spec.inputs)[0], _Watch()
    inputs, weights = _tensors((call.args, call.kwargs)), owned_tensors(spec.model)
    try:
        with torch.no_grad(), torch.device("meta"), FlopCounterMode(display=False) as counter, watch:
            outputs = sum(x.nbytes for x in _tensors(spec.model(*call.args, **call.kwargs)))
    except Exception:  # noqa: BLE001 - the problem's own code; what ran so far is estimate enough
        outputs, flops = watch.largest, {}
    else:
        conv = sum(count for op, count in counter.get_flop_counts().get("Global", {}).items() if "conv" in str(op))
        flops = {"conv": conv, "matmul": counter.get_total_flops() - conv}
        weights = [x for x in weights if storage_id(x) in watch.read]
    return Size(
        inputs=sum(x.nbytes for x in inputs),
        weights=sum(x.nbytes for x in weights),
        outputs=outputs,
        largest=watch.largest,
        ops=len(watch.calls),
        distinct=len(set(watch.calls)),
        flops=flops,
        half=any(x.dtype in (torch.bfloat16, torch.float16) for x in (*inputs, *weights)),
        heaviest=max((x.nbytes for x in weights), default=0),
        pointwise=watch.pointwise,
    )


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
