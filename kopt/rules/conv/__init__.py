"""Convolutions written in Triton, with what follows them fused."""

from kopt.rules.conv import depthwise, implicit_gemm
from kopt.rules.proposal import Rule

RULES: tuple[Rule, ...] = (depthwise.propose, implicit_gemm.propose)
