"""Pools, norms, softmax and scans."""
