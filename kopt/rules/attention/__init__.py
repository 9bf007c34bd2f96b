"""Attention that missed the fused path, and fused calls that do not suit their case."""

from kopt.rules.attention import flash_attention, wide_attention
from kopt.rules.proposal import Rule

RULES: tuple[Rule, ...] = (flash_attention.propose, wide_attention.propose)
