"""Convolutions written in Triton, with what follows them fused."""
