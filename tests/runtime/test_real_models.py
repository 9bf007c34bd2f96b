"""Models from transformers and timm, built from tiny configs, through gate 3 and then served."""

import copy

import pytest
import torch
from stitching import MARKED_LINEAR, OFFSET, bundle_for, saved
from torch.export import Dim
from torch.testing import assert_close

import kopt
from kopt.capture.model import CapturedModel
from kopt.capture.schema import Settings
from kopt.pipeline.device.model_gates import ModelGates

transformers, timm = pytest.importorskip("transformers"), pytest.importorskip("timm")
pytestmark = [
    pytest.mark.usefixtures("without_code_generation"),
    pytest.mark.filterwarnings("error::kopt.FallbackWarning"),
]
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}
LINEAR = MARKED_LINEAR.replace(str(OFFSET), "0")
PRODUCT = "def prepare(weight):\n    return weight.T.contiguous()\n\n\ndef run(x, weight):\n    return x @ weight\n"


def fine_tuned(model):
    other = copy.deepcopy(model)
    for weight in other.parameters():
        weight.add_(torch.randn_like(weight) / 50)
    return other


def passes_gate_3(model, inputs, bundle):
    verdict = ModelGates(CapturedModel(kopt.Spec(model, inputs), Settings({}, 0, None)), 0).accuracy(bundle)
    assert (verdict.status, verdict.detail, verdict.blind) == ("passed", "", False)


def padded(batch, length):
    return {
        "input_ids": torch.randint(50, (batch, length)),
        "attention_mask": (torch.arange(length) < torch.randint(2, length + 1, (batch, 1))).long(),
    }


@pytest.fixture
def bert():
    return transformers.BertModel(transformers.BertConfig(**SIZES, max_position_embeddings=32)).eval()


def test_one_bert_bundle_serves_a_fine_tuned_checkpoint_at_every_size_with_any_mask(bert, tmp_path):
    sizes = {0: Dim("batch", min=1, max=6), 1: Dim("length", min=4, max=32)}
    bundle = bundle_for(bert, padded(2, 9), source=LINEAR, dynamic_shapes=[sizes, sizes])
    tuned = fine_tuned(bert)
    fast = kopt.load(tuned, saved(bundle, tmp_path), strict=True)
    kopt.warmup(fast, padded(3, 20))
    with torch.compiler.set_stance("fail_on_recompile"):
        for batch, length in [(1, 4), (1, 31), (2, 16), (4, 23), (5, 8), (6, 32)]:
            inputs = padded(batch, length)
            assert_close(fast(**inputs).to_tuple(), tuned(**inputs).to_tuple())
    assert kopt.status(fast).calls["compiled"] == 0


def test_a_bundle_for_one_submodule_serves_it_inside_the_model(bert, tmp_path):
    inputs, layer = padded(2, 9), bert.encoder.layer[0].intermediate
    path, expected = saved(bundle_for(layer, (torch.randn(2, 9, 16),), source=LINEAR), tmp_path), bert(**inputs)
    fast = bert.encoder.layer[0].intermediate = kopt.load(layer, path)
    assert_close(bert(**inputs).to_tuple(), expected.to_tuple())
    assert kopt.status(fast).calls["optimised"] == 1


def test_llama_generates_the_same_tokens_through_a_static_cache(tmp_path):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, eos_token_id=None, pad_token_id=0)).eval()
    options = {"cache_implementation": "static", "disable_compile": True, "max_new_tokens": 5, "do_sample": False}
    prompts, calls = torch.randint(1, 50, (2, 2, 6)), []

    def record(module, args, kwargs):
        calls.append(copy.deepcopy(kopt.Call(*args, **kwargs)))

    with model.register_forward_pre_hook(record, with_kwargs=True):
        model.generate(prompts[0], **options)
    passes_gate_3(model, calls[1], bundle_for(model, calls[1], "mm", PRODUCT))
    bundle = bundle_for(model, calls[:2], "mm", PRODUCT)
    expected = [model.generate(prompt, **options) for prompt in prompts]
    model.forward = kopt.load(model.forward, saved(bundle, tmp_path))
    assert_close([model.generate(prompt, **options) for prompt in prompts], expected)
    assert kopt.status(model.forward).calls == {"optimised": 10, "compiled": 0, "eager": 0}


def test_a_timm_resnet_follows_its_batch_norm_statistics(tmp_path):
    model = timm.models.ResNet(timm.models.BasicBlock, (1, 1, 1, 1), channels=(8, 8, 8, 8), num_classes=5).eval()
    x = torch.randn(2, 3, 32, 32)
    folded = (
        "def prepare(gain, bias, mean, variance):\n    scale = gain / (variance + 1e-5).sqrt()\n"
        "    return scale[:, None, None], (bias - mean * scale)[:, None, None]\n\n\n"
        "def run(x, scale, shift):\n    return x * scale + shift\n"
    )
    bundle = bundle_for(model, (x,), "_native_batch_norm_legit_no_training", folded)
    fast = kopt.load(model := fine_tuned(model), saved(bundle, tmp_path))
    assert_close(fast(x), model(x))
    model.train()(torch.randn(4, 3, 32, 32) * 3 + 1)
    model.eval()
    assert_close(fast(x), model(x))
    assert kopt.status(fast).calls["optimised"] == 2
