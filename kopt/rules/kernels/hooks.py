"""What a kernel file imports for a draft to fill in. A replacement holds the draft's own in place of these.

In a jit function, `NAME_args` stands for a hook's operands, however many, and must be followed by a comma. The
launcher passes them as `*NAME_args`.
"""

from typing import Any

prologue: Any = None
epilogue: Any = None
# The annotation of what follows from an image's size or a sequence's length. It is `tl.constexpr` unless those vary.
spatial: Any = None
# These are not generated: the kernel file that imports `conv/kernels/cells.py` defines them.
place_product: Any = None
scaled_back: Any = None
is_harmed: Any = None
