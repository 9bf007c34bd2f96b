"""What a kernel imports to call a generated function. A replacement holds the emitter's text in place of these.

In a jit function, `NAME_args` stands for the hook's operands, however many, and must be followed by a comma. The
launcher passes them as `*NAME_args`.
"""

from typing import Any

prologue: Any = None
epilogue: Any = None
# These are not generated: the kernel file that imports `conv_cells` defines them.
place_product: Any = None
scaled_back: Any = None
is_harmed: Any = None
