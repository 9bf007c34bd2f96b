"""Launch configurations for a model's own Triton kernels."""
