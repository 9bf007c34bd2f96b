"""Attention that missed the fused path, and fused calls that do not suit their case."""
