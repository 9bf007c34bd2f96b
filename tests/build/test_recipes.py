"""The recipes of docs/serving.md, run as they are written."""

import functools
import re
from pathlib import Path

import pytest
import small_models
import torch

import kopt
from kopt._torch.serving import inductor
from kopt.bundle.coverage import coverage

GUIDE = (Path(__file__).parents[2] / "docs" / "serving.md").read_text()


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    """Runs the one under a heading, and gives its names. Inductor's C++ would take minutes."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(inductor, "compile_graph", lambda module, inputs, config: module.forward)
    monkeypatch.setattr(kopt, "build", functools.partial(kopt.build, rules="none", speed_gate=False), raising=False)
    warmup, warmed = kopt.warmup, []

    def warm_and_seed(fast):
        warmed.append(warmup(fast))
        torch.manual_seed(1)

    monkeypatch.setattr(kopt, "warmup", warm_and_seed, raising=False)

    def run(heading, **names):
        exec(
            re.search(rf"### {heading}\n.*?```python\n(.*?)```", GUIDE, re.DOTALL)[1], names := {"kopt": kopt, **names}
        )
        status = kopt.status(names["fast"])
        assert (status.fallbacks, status.graphs) == ((), warmed[0].graphs)
        assert status.calls["compiled"] > warmed[0].calls["compiled"] and not status.calls["eager"]
        return names | {"covers": coverage(kopt.inspect(next(tmp_path.glob("*.kopt"))).stitch.calls)}

    return run


def test_chat(recipe):
    model, prompts = small_models.llama(), ["a short text", "word " * 5, "a harbour"]
    texts = {"short": "word", "long": "word " * 10, "prompts": prompts}
    names = recipe(
        "Chat",
        model=model,
        tokenizer=small_models.tokenizer(model_input_names=["input_ids", "attention_mask"]),
        new_tokens=4,
        **texts,
    )
    assert torch.equal(names["result"], names["chat"](model, prompts))
    assert names["covers"] == [
        "prompt: batch 1 to 8, length 3 to 12, cache 6 to 15, with or without a mask",
        "decode: batch 1 to 8, cache 6 to 15",
    ]


def test_embeddings(recipe, tmp_path):
    model, texts = small_models.sentence_transformer(tmp_path / "bert"), ["a short text", "word " * 7, "a"] * 11
    names = recipe("Embeddings", model=model, texts=texts)
    torch.testing.assert_close(names["result"], model.encode(texts))
    assert names["covers"] == ["forward: batch 1 to 32, length 2 to 16"]


def test_speech(recipe):
    model, features = small_models.whisper(), torch.randn(3, 6, 20)
    names = recipe("Speech", model=model, features=features, new_tokens=4)
    assert torch.equal(names["result"], names["transcribe"](model, features))
    assert names["covers"] == ["model.encoder: batch 1 to 3", "prompt: batch 1 to 3", "decode: batch 1 to 3"]


def test_images(recipe):
    pipe = small_models.diffusion_pipeline()
    names = recipe("Images", model=pipe)
    torch.manual_seed(1)
    torch.testing.assert_close(
        names["result"], pipe("a harbour at dawn", num_inference_steps=4, output_type="pt").images
    )
    assert [line.partition(":")[0] for line in names["covers"]] == [
        "text_encoder",
        "unet",
        "vae.post_quant_conv",
        "vae.decoder",
    ]
