"""Convolutions that stay in cuDNN or cuBLAS, and their layout across the graph."""

from kopt.rules.cudnn import channels_last
from kopt.rules.proposal import Rule

RULES: tuple[Rule, ...] = (channels_last.propose,)
