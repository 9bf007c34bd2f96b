"""Convolutions written in Triton, with what follows them fused."""

from kopt.rules.conv import dense_block, depthwise, implicit_gemm
from kopt.rules.proposal import Rule

RULES: tuple[Rule, ...] = (dense_block.propose, depthwise.propose, implicit_gemm.propose)
