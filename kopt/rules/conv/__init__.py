"""Convolutions written in Triton, with what follows them fused."""

from kopt.rules.conv import dense_block, depthwise, direct, implicit_gemm
from kopt.rules.proposal import Rule

RULES: tuple[Rule, ...] = (dense_block.propose, depthwise.propose, implicit_gemm.propose, direct.propose)
