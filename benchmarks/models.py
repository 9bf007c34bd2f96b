"""Six real models in bf16, built from their configs with random weights. Each function is a factory for a SPEC.

They need `transformers` and `timm`, and download nothing. `tiny` shrinks a model until a CPU can build it.
"""

import importlib
from typing import Any

import torch

from kopt.spec import Spec


def bert(device: str = "cuda", tiny: bool = False) -> Spec:
    """BERT-base on 32 sequences of 128 tokens, with no padding mask."""
    small = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    return _transformer("BertModel", device, small if tiny else {}, (2, 8) if tiny else (32, 128))


def gpt2(device: str = "cuda", tiny: bool = False) -> Spec:
    """GPT-2 with its output layer, on 8 sequences of 512 tokens."""
    small = {"n_embd": 32, "n_head": 2, "n_layer": 1}
    return _transformer("GPT2LMHeadModel", device, small if tiny else {}, (2, 8) if tiny else (8, 512))


def llama(device: str = "cuda", tiny: bool = False) -> Spec:
    """A Llama that is 2048 wide and 8 layers deep, on 4 single tokens with no cache."""
    width, inner, heads, layers = (32, 64, 4, 1) if tiny else (2048, 5632, 32, 8)
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": heads // 4}
    return _transformer("LlamaForCausalLM", device, sizes, (4, 1))


def vit(device: str = "cuda", tiny: bool = False) -> Spec:
    small = {"img_size": 32, "embed_dim": 32, "num_heads": 2, "depth": 1}
    return _vision("vit_base_patch16_224", device, small if tiny else {})


def resnet(device: str = "cuda", tiny: bool = False) -> Spec:
    # timm would start each block's last batch norm at zero, which hides the block from the gates.
    small = {"layers": (1, 1, 1, 1), "channels": (8, 8, 8, 8)}
    return _vision("resnet50", device, small if tiny else {}, zero_init_last=False)


def convnext(device: str = "cuda", tiny: bool = False) -> Spec:
    # A layer scale of 1e-6, timm's default, would do the same.
    small = {"depths": (1, 1, 1, 1), "dims": (8, 8, 16, 16)}
    return _vision("convnext_tiny", device, small if tiny else {}, ls_init_value=0.5)


def _transformer(name: str, device: str, sizes: dict[str, int], shape: tuple[int, int]) -> Spec:
    kind = getattr(importlib.import_module("transformers"), name)
    with torch.device(device):
        model = kind(kind.config_class(use_cache=False, **sizes))

    def draw() -> dict[str, torch.Tensor]:
        return {"input_ids": torch.randint(model.config.vocab_size, shape, device=device)}

    return Spec(model.bfloat16().eval(), draw(), draw=draw)


def _vision(name: str, device: str, shrink: dict[str, Any], **settings: Any) -> Spec:
    """A timm model on 32 images of 224 x 224, unless it is shrunk."""
    with torch.device(device):
        model = importlib.import_module("timm").create_model(name, **shrink, **settings)
        images = torch.randn((2, 3, 32, 32) if shrink else (32, 3, 224, 224))
    return Spec(model.bfloat16().eval(), (images.bfloat16(),))
