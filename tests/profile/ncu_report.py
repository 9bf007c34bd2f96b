"""Rows of a real report, from Nsight Compute 2025.3 on an H200.

Its launches take a float32 4096 x 4096 matrix: an uncoalesced copy, a coalesced one, and cuBLAS's product.
"""

from pathlib import Path

REPORT = Path(__file__).parents[1] / "fixtures" / "ncu-details.csv"
