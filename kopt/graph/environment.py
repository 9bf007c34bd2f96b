"""The facts about this process that evidence depends on."""

import platform
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton

from kopt.bundle.schema import Environment
from kopt.graph.ir import Node

_CUDA_SWITCHES = {
    "fp16_reduction": "allow_fp16_reduced_precision_reduction",
    "bf16_reduction": "allow_bf16_reduced_precision_reduction",
    "fp16_accumulation": "allow_fp16_accumulation",
}


def environment(device: torch.device, frozen: bool = False) -> Environment:
    backends: Any = torch.backends
    versions = (str(torch.__version__), triton.__version__)
    if device.type != "cuda":
        precision = {"matmul": _float32(backends.mkldnn.matmul), "conv": _float32(backends.mkldnn.conv)}
        return Environment("cpu", "CPU", platform.machine(), *versions, precision, frozen)
    precision = {"matmul": _float32(backends.cuda.matmul), "conv": _float32(backends.cudnn.conv)}
    precision |= {key: "on" if getattr(backends.cuda.matmul, flag) else "off" for key, flag in _CUDA_SWITCHES.items()}
    gpu = torch.cuda.get_device_properties(device)
    return Environment("cuda", gpu.name, architecture_of(gpu), *versions, precision, frozen, gpu.multi_processor_count)


def architecture_of(gpu: Any) -> str:
    """`sm_90` or `gfx90a`, from a GPU's properties. ROCm's capabilities look like NVIDIA's: an MI200's is (9, 0)."""
    return gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"


def set_precision(device: str, precision: Mapping[str, str]) -> None:
    """Gives a worker the flags that the model runs under."""
    backends: Any = torch.backends
    if device == "cpu":
        backends.mkldnn.matmul.fp32_precision = precision["matmul"]
        backends.mkldnn.conv.fp32_precision = precision["conv"]
        return
    # Parts of torch still read these older switches, which raise once the newer ones have been set apart from them.
    backends.cuda.matmul.allow_tf32 = precision["matmul"] == "tf32"
    backends.cudnn.allow_tf32 = precision["conv"] == "tf32"
    for key, flag in _CUDA_SWITCHES.items():
        setattr(backends.cuda.matmul, flag, precision[key] == "on")


def unguarded_flags(replaced: Sequence[Node] | None = None) -> Callable[[], object] | None:
    """Reads the precision flags that Dynamo does not guard: those that these nodes obey, or all. None if none do."""
    backends: Any = torch.backends
    flags = {
        "cpu": [(backends.mkldnn.matmul, "fp32_precision"), (backends.mkldnn.conv, "fp32_precision")],
        "conv": [(backends.cudnn.conv, "fp32_precision")],
        "half": [(backends.cuda.matmul, "allow_fp16_accumulation")],
    }
    wanted = flags.keys() if replaced is None else set(map(_obeys, replaced))
    read = [flag for group, members in flags.items() if group in wanted for flag in members]
    return (lambda: [getattr(owner, name) for owner, name in read]) if read else None


def _obeys(node: Node) -> str | None:
    if node.kind != "compute" or node.tensor is None:
        return None
    if node.tensor.device == "cpu":
        return "cpu"
    if "conv" in node.name:
        return "conv" if node.tensor.dtype == "float32" else None
    return "half" if node.tensor.dtype == "float16" and node.name.endswith("mm") else None


def _float32(backend: Any) -> str:
    return "ieee" if backend.fp32_precision == "none" else backend.fp32_precision
