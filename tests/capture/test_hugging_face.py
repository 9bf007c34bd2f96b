import json
import shutil
import sys

import pytest
import stitching
import torch
import transformers

import kopt
from kopt._torch.serving import inductor
from kopt.bundle.coverage import coverage
from kopt.capture.spec_loader import load_spec
from kopt.errors import SpecError
from kopt.spec import SpecRef, spec_name, spec_origin, split_spec

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 50}
MARK = "import pathlib\npathlib.Path({!r}).touch()\ndef generate(*args, **kwargs): ...\n"


@pytest.fixture(autouse=True)
def no_questions(monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *args: pytest.fail("transformers asked a question"))


@pytest.fixture
def folder(tmp_path):
    def save(name, dtype=torch.float32, **config):
        kind = getattr(transformers, name)
        kind(kind.config_class(**SIZES | {"max_position_embeddings": 32} | config)).to(dtype).save_pretrained(tmp_path)
        return tmp_path

    return save


def load(folder, **args):
    return load_spec(SpecRef(f"hf:{folder}", "cpu", args), 0)


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def requests_of(spec):
    """The keywords of each call that the workload makes, with a stand-in for the model."""

    class Model(dict):
        generate = __call__ = dict

    return spec.inputs(Model())


def corners(requests):
    return {(*one["input_ids"].shape, not one["attention_mask"].all()) for one in requests}


def test_a_causal_model_generates_at_every_corner_with_and_without_left_padding(folder):
    spec = load(folder("LlamaForCausalLM", torch.bfloat16), max_batch=3, min_prompt=4, max_prompt=10, max_new_tokens=5)
    assert (type(spec.model).__name__, spec.model.dtype) == ("LlamaForCausalLM", torch.bfloat16)
    requests = requests_of(spec)
    assert corners(requests) > {(rows, n, padded) for rows in (1, 3) for n in (4, 10) for padded in (False, True)}
    assert all(one["attention_mask"][:, -1].all() for one in requests)
    assert max(one.get("max_cache_len", 0) for one in requests) == 15
    lengths = [one["input_ids"].shape[1] + one["max_new_tokens"] for one in requests]
    assert [tokens.shape[1] for tokens in spec.inputs(spec.model)] == lengths


@pytest.mark.parametrize(
    ("positions", "args", "prompt", "new"),
    [(4096, {}, 512, 128), (32, {}, 24, 8), (32, {"max_prompt": 30}, 30, 2), (32, {"max_new_tokens": 20}, 12, 20)],
)
def test_a_dynamic_cache_grows_to_bounds_that_fit_the_model(folder, positions, args, prompt, new):
    requests = requests_of(load(folder("LlamaForCausalLM", max_position_embeddings=positions), cache="dynamic", **args))
    assert max((one["input_ids"].shape[1], one["min_new_tokens"]) for one in requests) == (prompt, new)
    assert not any("cache_implementation" in one for one in requests)


@pytest.mark.parametrize(
    ("saved", "loaded", "longest", "token_types"),
    [
        ("BertForMaskedLM", "BertModel", 32, True),
        ("RobertaForSequenceClassification", "RobertaForSequenceClassification", 30, False),
    ],
)
def test_an_encoder_is_called_as_its_tokenizer_would_call_it(folder, saved, loaded, longest, token_types):
    spec = load(folder(saved), dtype="float16", max_batch=3)
    assert (type(spec.model).__name__, spec.model.dtype, spec.model.training) == (loaded, torch.float16, False)
    requests = requests_of(spec)
    assert corners(requests) > {(rows, n, padded) for rows in (1, 3) for n in (2, longest) for padded in (False, True)}
    assert all(one["attention_mask"][:, 0].all() and ("token_type_ids" in one) == token_types for one in requests)
    assert len(spec.inputs(spec.model)) == len(requests)


@pytest.mark.parametrize(
    ("saved", "args", "message"),
    [
        ("LlamaForCausalLM", {"batch": 2}, "no --arg batch. Known: dtype, max_batch"),
        ("LlamaForCausalLM", {"dtype": "bf16"}, "Give one of auto, bfloat16"),
        ("LlamaForCausalLM", {"max_batch": 0}, "positive integer"),
        ("LlamaForCausalLM", {"max_prompt": 30, "max_new_tokens": 3}, "need 33 positions, and the model has 32"),
        ("LlamaForCausalLM", {"min_prompt": 9, "max_prompt": 8}, "min_prompt is 9"),
        ("BertModel", {"cache": "static"}, "no --arg cache"),
        ("BertModel", {"max_length": 33}, "has 32 positions"),
        ("LlamaForSequenceClassification", {}, "is a LlamaForSequenceClassification.*Write a factory"),
        ("ViTModel", {}, "is a ViTModel.*Write a factory"),
    ],
)
def test_a_bad_argument_or_another_kind_of_model_gives_one_line(folder, saved, args, message):
    with pytest.raises(SpecError, match=message) as caught:
        load(folder(saved), **args)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "bart", "architectures": ["BartModel"], "is_encoder_decoder": True}, "is a BartModel"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "own.Config"}}, "repository's own code"),
        ({"model_type": "novel"}, "model type 'novel', which transformers"),
        ({"model_type": "llama", "attn_implementation": "some/kernel"}, "repository some/kernel"),
        ({"model_type": "llama", "architectures": ["LlamaForCausalLM"]}, "cannot load.*needs whole weights"),
        ({}, "names no model"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SpecError, match=message):
        load(tmp_path)


def test_a_repository_s_code_and_decoding_method_are_left_unused(folder):
    path = folder("LlamaForCausalLM")
    (path / "custom_generate").mkdir()
    for file in ("own.py", "custom_generate/generate.py"):
        (path / file).write_text(MARK.format(str(path / "ran")))
    edit(path / "config.json", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    edit(path / "generation_config.json", penalty_alpha=0.6, top_k=4, stop_strings=["."])
    spec = load(path, max_batch=1, max_prompt=2, max_new_tokens=1)
    assert spec.inputs(spec.model) and not (path / "ran").exists()


def test_pickled_weights_may_hold_only_tensors(folder):
    path = folder("BertModel")
    weights = load(path).model.state_dict()
    (path / "model.safetensors").unlink()
    torch.save(weights, path / "pytorch_model.bin")
    assert torch.equal(load(path).model.pooler.dense.weight, weights["pooler.dense.weight"])
    torch.save(weights | {"other": path}, path / "pytorch_model.bin")
    with pytest.raises(SpecError, match=r"UnpicklingError.*holds only tensors"):
        load(path)


def test_without_transformers_it_says_what_to_install(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text("{}")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SpecError, match="pip install --upgrade transformers"):
        load(tmp_path)


def test_a_name_is_checked_before_any_import_and_shows_no_path(tmp_path):
    for text, message in (
        ("hf:", "neither a folder"),
        ("hf:./absent", "neither"),
        (f"hf:{tmp_path}", "no config.json"),
    ):
        with pytest.raises(SpecError, match=message):
            split_spec(text)
    (tmp_path / "tuned").mkdir()
    (tmp_path / "tuned/config.json").write_text("{}")
    with pytest.raises(SpecError, match="Did you mean hf:"):
        split_spec(f"{tmp_path}/tuned")
    shutil.copytree(tmp_path / "tuned", tmp_path / "moved")
    assert spec_origin(f"hf:{tmp_path}/tuned") == spec_origin(f"hf:{tmp_path}/moved") != spec_origin("hf:org/tuned")
    assert [spec_name(f"hf:{tmp_path}/tuned/"), spec_name("hf:org/tuned")] == ["hf:tuned", "hf:org/tuned"]


@pytest.mark.parametrize(
    ("saved", "args", "covers"),
    [
        ("BertModel", {}, "batch 1 to 3, length 2 to 32"),
        ("LlamaForCausalLM", {"max_prompt": 9, "max_new_tokens": 3}, "batch 1 to 3, length 2 to 9"),
    ],
)
def test_a_bundle_serves_the_model_as_production_loads_and_calls_it(folder, monkeypatch, saved, args, covers):
    monkeypatch.setattr(inductor, "compile_graph", lambda module, inputs, config: module.forward)  # it is slow
    spec = load(path := folder(saved), max_batch=3, **args)
    bundle = stitching.bundle_for(spec.model, spec.inputs, op=None)
    assert covers in str(coverage(bundle.stitch.calls))

    fast = kopt.load(
        type(spec.model).from_pretrained(path), stitching.saved(bundle, path), strict=True, on_miss="raise"
    )
    tokens = torch.randint(3, 50, (2, 7))
    batch = {"input_ids": tokens, "attention_mask": (torch.arange(14).view(2, 7) > 1).long()}
    with torch.no_grad():
        if saved == "BertModel":
            fast(**batch, token_type_ids=torch.zeros_like(tokens))
        else:
            fast.generate(**batch, max_new_tokens=2, do_sample=True, cache_implementation="static")
    assert kopt.status(fast).calls["compiled"] and not kopt.status(fast).fallbacks
