"""Recurrent layers and loops, which take several launches a step."""

from kopt.rules.proposal import Rule
from kopt.rules.recurrent import resident_rnn, unrolled_rnn

RULES: tuple[Rule, ...] = (resident_rnn.propose, unrolled_rnn.propose)
