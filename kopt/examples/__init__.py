"""Models for `example:NAME`, each a module in KernelBench's convention or with a function `factory`."""

EXAMPLES = ("encoder", "matmul", "softmax", "helion_norm")
