"""Gate 1: a candidate passes the allow-list, traces to the region's outputs, compiles, and survives a dry run."""

from collections.abc import Sequence

import torch

from kopt.gates import tensors
from kopt.graph.convert import tensor_type
from kopt.graph.ir import Graph
from kopt.graph.replacement import Program

# Without a GPU, kernels are still compiled, for the H100 and H200.
_CROSS_ARCH = 90
_CROSS_SHARED_BYTES = 232_448


def check_static(program: Program, region: Graph, inputs: Sequence[torch.Tensor]) -> None:
    """Raises what stops one config of a program. Loading the program has applied the allow-list already."""
    data, weights = split_inputs(region, inputs)
    if not any(tensor.is_cuda for tensor in inputs):
        for kernel in program.cross_compile(data, weights, _CROSS_ARCH) if program.uses_triton else ():
            if kernel.metadata.shared > _CROSS_SHARED_BYTES:
                raise MemoryError(
                    f"{kernel.name} needs {kernel.metadata.shared} bytes of shared memory, and an sm_{_CROSS_ARCH} GPU "
                    f"has {_CROSS_SHARED_BYTES}. Use smaller blocks or fewer stages."
                )
    # Copies, because a program that writes to its inputs must not spoil them for the next.
    data, weights = ([tensors.copy(tensor) for tensor in group] for group in (data, weights))
    prepared = program.prepare(weights)
    types = [*map(region.tensor, region.inputs[: len(data)]), *filter(None, map(tensor_type, prepared))]
    program.trace(types, [region.tensor(i) for i in region.outputs])
    program.run(data, prepared)
    if any(tensor.is_cuda for tensor in inputs):
        torch.cuda.synchronize()


def split_inputs(region: Graph, inputs: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    count = sum(node.kind == "data" for node in region.nodes)
    return list(inputs[:count]), list(inputs[count:])
