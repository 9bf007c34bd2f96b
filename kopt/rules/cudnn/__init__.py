"""Convolutions that stay in cuDNN or cuBLAS, and their layout across the graph."""
