"""Products in 16-bit types and TF32, fused with what surrounds them."""

from kopt.rules.matmul import decode, fused, library, mlp
from kopt.rules.proposal import Rule

RULES: tuple[Rule, ...] = (library.propose, fused.propose, mlp.propose, decode.propose)
