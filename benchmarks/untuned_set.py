"""Eight models that no rule was written or tuned for, in the form of the serving set.

They show what a user's own model may gain. Once a rule has been changed for one of them, put another in its place.
"""

import importlib

import torch

from benchmarks.model_parts import (
    TINY,
    TINY_HEADS,
    FirstOutput,
    decode,
    made,
    noise,
    padded,
    tokens,
    transformer,
    vision,
)
from kopt.spec import Spec

_NO_PADDING = {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}


def olmo2_decode(device: str = "cuda", tiny: bool = False) -> Spec:
    """Six layers of OLMo 2 1B, on a token for each of four sequences."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "num_hidden_layers": 6}
    return decode("Olmo2ForCausalLM", sizes | _NO_PADDING | {"vocab_size": 100_352}, 4, device, tiny)


def stablelm_decode(device: str = "cuda", tiny: bool = False) -> Spec:
    """Six layers of StableLM 3B, on one token."""
    return decode("StableLmForCausalLM", {"num_hidden_layers": 6}, 1, device, tiny)


def granite_prefill(device: str = "cuda", tiny: bool = False) -> Spec:
    """Four layers of Granite 3 2B, on two prompts of 1536 tokens, with logits for the last."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 4, "num_key_value_heads": 8}
    sizes |= {"vocab_size": 49_159}
    scales = {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "attention_multiplier": 1 / 64}
    net = transformer("GraniteForCausalLM", sizes | scales, device, TINY | TINY_HEADS, tiny)
    ids = tokens(net, 2, 16 if tiny else 1536)
    return Spec(FirstOutput(net, use_cache=False, logits_to_keep=1).eval(), {"input_ids": ids})


def albert(device: str = "cuda", tiny: bool = False) -> Spec:
    """Six layers of ALBERT-base, on 24 texts that are padded to 384 tokens."""
    sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "num_hidden_layers": 6}
    return padded(transformer("AlbertModel", sizes, device, TINY, tiny), *((2, 16) if tiny else (24, 384)))


def ast(device: str = "cuda", tiny: bool = False) -> Spec:
    """Four layers of the Audio Spectrogram Transformer, on eight clips of ten seconds."""
    net = transformer("ASTModel", {"num_hidden_layers": 4}, device, TINY | {"max_length": 32}, tiny)
    return Spec(FirstOutput(net).eval(), {"input_values": noise(device, 1 if tiny else 8, net.config.max_length, 128)})


def beit(device: str = "cuda", tiny: bool = False) -> Spec:
    """BEiT-base, on 24 images."""
    return vision("beit_base_patch16_224", device, {"img_size": 32, "embed_dim": 32, "num_heads": 2, "depth": 1}, tiny)


def mobilenet(device: str = "cuda", tiny: bool = False) -> Spec:
    """MobileNetV3-Large, on 24 images."""
    return vision("mobilenetv3_large_100", device, {}, tiny)


def pixart(device: str = "cuda", tiny: bool = False) -> Spec:
    """Four blocks of PixArt, on two images of 512 x 512 and their prompts of 120 tokens."""
    kind = importlib.import_module("diffusers").PixArtTransformer2DModel
    heads, layers, side = (1, 1, 8) if tiny else (16, 4, 64)
    sizes = {"num_attention_heads": heads, "cross_attention_dim": 72 * heads, "caption_channels": 4096}
    net = made(lambda: kind(num_layers=layers, sample_size=side, **sizes), device)
    inputs = {
        "hidden_states": noise(device, 2, 4, side, side),
        "encoder_hidden_states": noise(device, 2, 120, 4096),
        "timestep": torch.full((2,), 500, device=device),
    }
    return Spec(FirstOutput(net, return_dict=False).eval(), inputs)
