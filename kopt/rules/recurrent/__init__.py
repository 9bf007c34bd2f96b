"""Recurrent layers, which cuDNN runs as two launches a step."""

from kopt.rules.proposal import Rule
from kopt.rules.recurrent import resident_rnn

RULES: tuple[Rule, ...] = (resident_rnn.propose,)
