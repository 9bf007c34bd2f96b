"""Gate 1: a candidate passes the allow-list, traces to the region's outputs, compiles, and survives a dry run."""

import concurrent.futures
import contextlib
from collections.abc import Sequence
from typing import Any

import torch
import triton

from kopt.bundle.schema import Environment, GateResult, Setting
from kopt.capture.model import CapturedModel
from kopt.errors import ReplacementError
from kopt.gates.errors import explain_error, failed_by
from kopt.gates.harness.guard_bands import BandedAllocator
from kopt.graph.convert import allocate, tensor_type
from kopt.graph.cross_compile import cross_compile
from kopt.graph.ir import Graph, Tensor
from kopt.graph.regions import Site
from kopt.graph.replacement import LoadedReplacement
from kopt.runtime.prepared import WeightStore
from kopt.runtime.stitching import PlacedReplacement, patches_for
from kopt.workers.device import using

Types = list[Tensor]

# Without a GPU, kernels are still compiled, for the H100 and H200.
_CROSS_ARCH = 90
_CROSS_SHARED_BYTES = 232_448


def check_static(
    replacement: LoadedReplacement,
    region: Graph,
    inputs: Sequence[torch.Tensor],
    frozen: bool = False,
    traced: Types | None = None,
) -> Types:
    """Raises what stops one config of a replacement, or gives the types that its `run` takes.

    Loading it has applied the allow-list already. It is known to trace with the types `traced`.
    """
    data, weights = split_inputs(region, inputs)
    if not any(tensor.is_cuda for tensor in inputs):
        _cross_compile(replacement, data, weights, _CROSS_ARCH)
    # Copies and guard bands, because a stray write must not spoil the inputs and references of the next one.
    allocator = BandedAllocator()
    data, weights = ([allocator.copy(tensor) for tensor in group] for group in (data, weights))
    with allocator:
        prepared = replacement.prepare(weights)
    types = [*map(region.tensor, region.inputs[: len(data)]), *filter(None, map(tensor_type, prepared))]
    if traced != types:
        _trace(replacement, region, types, frozen)
    with allocator:
        replacement.run(data, prepared)
    if any(tensor.is_cuda for tensor in inputs):
        torch.cuda.synchronize()
    if breach := allocator.breach():
        raise ReplacementError(f"The dry run {breach}. Check each store's offsets and mask.")
    return types


def gate_open_sizes(
    model: CapturedModel,
    call: int,
    source: str,
    pinned: tuple[dict[str, Setting], dict[str, int]],
    sites: Sequence[Site],
) -> GateResult:
    """For a range: the candidate assumes no size, since it traces at each site with symbolic ones, as when served."""
    graph = model.calls[call].runs[0].graphs[0].source
    try:
        replacement = LoadedReplacement(source, *pinned)
        with using(model.device):
            placed = [PlacedReplacement(replacement, site.inputs, site.outputs) for site in sites]
            patches_for(graph, placed, WeightStore(frozen=model.settings.frozen))
    except Exception as error:  # noqa: BLE001 - a gate that throws has failed
        return failed_by(error, "static")
    return GateResult("static", "passed", "It assumes nothing of the sizes but their bounds.")


def trace_configs(
    replacements: Sequence[LoadedReplacement], region: Graph, types: Types, frozen: bool
) -> dict[LoadedReplacement, Types]:
    """Those that trace with another config's types. Needs no device. Any error comes up again in `check_static`."""
    traced = {}
    for replacement in replacements:
        with contextlib.suppress(Exception):
            _trace(replacement, region, types, frozen)
            traced[replacement] = types
    return traced


def _trace(replacement: LoadedReplacement, region: Graph, types: Types, frozen: bool) -> None:
    """`types` are those that `run` takes."""
    outputs = [region.tensor(i) for i in region.outputs]
    if frozen or not replacement.prepares:
        replacement.trace(types, outputs, written=region.written)
        return
    inputs = [region.tensor(i) for i in region.inputs]
    weights = tuple(region.tensor(i) for i in region.inputs if region.nodes[i].kind == "weight")
    prepared = types[len(inputs) - len(weights) :]
    constants = [prepared[i] for i in replacement.traced_prepare(weights).constants]
    replacement.trace([*inputs, *constants], outputs, weights=weights, written=region.written)


def compiled_kernels(replacement: LoadedReplacement, region: Graph, environment: Environment) -> list[Any]:
    """Each Triton launch's kernel, compiled for the environment, unless that is an AMD GPU. Needs no device."""
    arch = _arch(environment)
    if not (replacement.uses_triton and arch):
        return []
    return cross_compile(replacement, *_stand_ins(region), arch, environment.multiprocessors)


def compile_configs(replacements: Sequence[LoadedReplacement], region: Graph, environment: Environment) -> None:
    """Fills Triton's cache for several configs at once. Any error comes up again in `check_static`."""
    with concurrent.futures.ThreadPoolExecutor() as threads:
        for replacement in replacements:
            threads.submit(compiled_kernels, replacement, region, environment)


def lint(source: str, region: Graph, environment: Environment) -> str:
    """The part of this gate that can be done away from the GPU: an error that every config would meet there."""
    if environment.triton != triton.__version__ or not _arch(environment):
        return ""
    data, weights = _stand_ins(region)
    faults = []
    for config in LoadedReplacement(source).configs:
        try:
            _cross_compile(LoadedReplacement(source, config), data, weights, _arch(environment))
            return ""
        except (triton.CompilationError, ReplacementError, NameError) as error:
            faults.append(explain_error(error))
        except Exception:  # noqa: BLE001 - it may come from the missing GPU, so the GPU decides
            return ""
    return faults[0]


def _stand_ins(region: Graph) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    return split_inputs(region, [allocate(region.tensor(i), "meta") for i in region.inputs])


def _arch(environment: Environment) -> int:
    """0 for a GPU that is not NVIDIA's."""
    if environment.device == "cpu":
        return _CROSS_ARCH
    return int(environment.arch.removeprefix("sm_")) if environment.arch.startswith("sm_") else 0


def _cross_compile(
    replacement: LoadedReplacement, data: Sequence[torch.Tensor], weights: Sequence[torch.Tensor], arch: int
) -> None:
    for kernel in cross_compile(replacement, data, weights, arch) if replacement.uses_triton else ():
        if arch == _CROSS_ARCH and kernel.metadata.shared > _CROSS_SHARED_BYTES:
            raise ReplacementError(
                f"{kernel.name} needs {kernel.metadata.shared} bytes of shared memory, and an sm_{arch} GPU has "
                f"{_CROSS_SHARED_BYTES}. Use smaller blocks or fewer stages."
            )


def split_inputs(region: Graph, inputs: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    count = sum(node.kind == "data" for node in region.nodes)
    return list(inputs[:count]), list(inputs[count:])
