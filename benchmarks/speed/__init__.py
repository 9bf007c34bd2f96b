"""How much faster a bundle is than torch.compile. docs/benchmarks.md gives the method."""
