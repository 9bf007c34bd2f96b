"""Models for `example:NAME`, each a module in KernelBench's convention."""

EXAMPLES = ("encoder",)
