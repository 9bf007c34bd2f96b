"""GPUs in exclusive-process mode, which admit one process where a build needs several. Imports no torch."""

import ctypes

from kopt.errors import ResourceError

REMEDY = "Set the default mode with `nvidia-smi -c DEFAULT`, or share the GPU through NVIDIA's MPS daemon."

# CU_DEVICE_ATTRIBUTE_COMPUTE_MODE and CU_COMPUTEMODE_EXCLUSIVE_PROCESS in cuda.h.
_COMPUTE_MODE, _EXCLUSIVE_PROCESS = 20, 3


def is_exclusive(index: int) -> bool:
    """Asks the driver, since torch does not say. Under MPS, such a GPU still serves several processes."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    device, mode = ctypes.c_int(), ctypes.c_int()
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.pointer(device), index)
        or driver.cuDeviceGetAttribute(ctypes.pointer(mode), _COMPUTE_MODE, device)
    )
    return not failed and mode.value == _EXCLUSIVE_PROCESS


def busy_gpu(error: BaseException) -> ResourceError | None:
    """What to raise instead of CUDA's refusal to give this process a context."""
    if "busy or unavailable" not in str(error):
        return None
    return ResourceError(
        "CUDA says that the GPU is busy or unavailable, as it does in exclusive-process mode once one process has it. "
        f"kopt needs one process for the model and others for the candidates. {REMEDY}"
    )
