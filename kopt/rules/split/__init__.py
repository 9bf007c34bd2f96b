"""float32 products on float16 tensor cores, at float32's accuracy."""

from kopt.rules.proposal import Rule
from kopt.rules.split import split_matmul

RULES: tuple[Rule, ...] = (split_matmul.propose,)
