"""Programmatic dependent launch, from sm_90: a kernel starts while the one before it ends, and then waits for it.

Until the wait, any memory may still be written: a live model may just have prepared a weight. So a kernel only asks the
L2 cache for what it will read. All writes pass through that cache, and so the loads after the wait are never stale.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def prefetch(rows, step, LENGTH: tl.constexpr):
    """Asks for the first LENGTH 16-bit values, `step` apart, from each of a column of pointers."""
    column = tl.arange(0, triton.next_power_of_2((LENGTH + 31) // 32))[None, :] * 32
    at = (rows + tl.minimum(column, LENGTH - 1) * step).to(tl.int64)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [at], tl.int32, False, 1)


@triton.jit
def wait_for_inputs():
    """Lets the next launch start too. It in turn waits for this one to end."""
    gdc_launch_dependents()
    gdc_wait()
