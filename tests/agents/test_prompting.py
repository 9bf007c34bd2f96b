"""Prompts are cut to fit, whatever they hold."""

import random

from kopt.agents.prompting import clip, count_tokens, prompt

PIECES = ["word ", "\n", " " * 300, "\t", "1234567", "+-*/", "\u6f22", "$source", "```"]


def texts(count):
    rng = random.Random(0)
    return [(rng, "".join(rng.choices(rng.sample(PIECES, 3), k=rng.randrange(1500)))) for _ in range(count)]


def test_clipped_text_fits_and_text_that_fits_is_untouched():
    for rng, text in texts(200):
        tokens = rng.randrange(-50, 1000)
        assert count_tokens(clip(text, tokens)) <= max(tokens, 20)
        assert clip(text, count_tokens(text)) == text


def test_a_prompt_loses_the_middle_of_its_longest_field():
    source = "first\n" + "x = y + 1\n" * 5000 + "last"
    text = prompt("executor", 1000, region="the region", source=source, task="costs $5")
    assert count_tokens(text) <= 1000
    assert all(part in text for part in ("the region", "first", "cut to fit", "last", "costs $5"))


def test_a_prompt_with_no_room_is_still_written():
    for rng, text in texts(30):
        assert "the task" in prompt("executor", rng.randrange(-50, 50), region=text, source=text, task="the task")
