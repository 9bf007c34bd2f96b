"""The serving set: eleven calls of real models in bf16, with random weights. Each function is a factory for a SPEC.

Most have fewer layers than their namesakes. Nothing is downloaded. `tiny` shrinks a model until a CPU can build it.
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

_LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "tie_word_embeddings": True,
    "max_position_embeddings": 8192,
}
_QWEN3 = {"num_attention_heads": 32, "head_dim": 128, "vocab_size": 32_000}


def llama_decode(device: str = "cuda", tiny: bool = False) -> Spec:
    """Llama 3.2 1B's sizes, on one token."""
    return decode("LlamaForCausalLM", _LLAMA_1B, 1, device, tiny)


def qwen3_decode(device: str = "cuda", tiny: bool = False) -> Spec:
    """Eight layers of Qwen3 4B, on a token for each of eight sequences."""
    sizes = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 8, "num_key_value_heads": 8}
    return decode("Qwen3ForCausalLM", _QWEN3 | sizes, 8, device, tiny)


def moe_decode(device: str = "cuda", tiny: bool = False) -> Spec:
    """Four layers of Qwen3 30B-A3B, on one token."""
    sizes = {"hidden_size": 2048, "num_hidden_layers": 4, "num_key_value_heads": 4, "num_experts_per_tok": 8}
    sizes |= {"num_experts": 16 if tiny else 128, "moe_intermediate_size": 32 if tiny else 768}
    return decode("Qwen3MoeForCausalLM", _QWEN3 | sizes, 1, device, tiny)


def llama_prefill(device: str = "cuda", tiny: bool = False) -> Spec:
    """Six layers of Llama 3.2 1B, on a prompt of 2048 tokens, with logits for the last."""
    net = transformer("LlamaForCausalLM", _LLAMA_1B | {"num_hidden_layers": 6}, device, TINY | TINY_HEADS, tiny)
    ids = tokens(net, 1, 16 if tiny else 2048)
    return Spec(FirstOutput(net, use_cache=False, logits_to_keep=1).eval(), {"input_ids": ids})


def modernbert(device: str = "cuda", tiny: bool = False) -> Spec:
    """Six layers of ModernBERT-base, on 16 texts that are padded to 1024 tokens."""
    special = {f"{name}_token_id": i for i, name in enumerate(("pad", "bos", "eos", "cls", "sep"))}
    net = transformer("ModernBertModel", {"num_hidden_layers": 6}, device, TINY | special, tiny)
    return padded(net, *((2, 16) if tiny else (16, 1024)))


def roberta(device: str = "cuda", tiny: bool = False, layers: int | None = None) -> Spec:
    """Six layers of RoBERTa-base, on 32 texts that are padded to 256 tokens."""
    depth = {"num_hidden_layers": layers or (2 if tiny else 6)}
    return padded(transformer("RobertaModel", depth, device, TINY | depth, tiny), *((2, 16) if tiny else (32, 256)))


def whisper_encoder(device: str = "cuda", tiny: bool = False) -> Spec:
    """Four layers of Whisper large's encoder, on four clips of 30 seconds."""
    whisper = importlib.import_module("transformers.models.whisper.modeling_whisper")
    width, heads, layers, positions, clips = (64, 4, 2, 16, 1) if tiny else (1280, 20, 4, 1500, 4)
    config = whisper.WhisperConfig(
        d_model=width,
        encoder_layers=layers,
        encoder_attention_heads=heads,
        encoder_ffn_dim=4 * width,
        num_mel_bins=128,
        max_source_positions=positions,
    )
    net = made(lambda: FirstOutput(whisper.WhisperEncoder(config)), device)
    return Spec(net, {"input_features": noise(device, clips, 128, 2 * positions)})


def flux(device: str = "cuda", tiny: bool = False) -> Spec:
    """One double and two single blocks of FLUX.1, on 4096 image tokens and 512 text tokens."""
    kind = importlib.import_module("diffusers").FluxTransformer2DModel
    heads, image, text = (1, 16, 8) if tiny else (24, 4096, 512)
    net = made(lambda: kind(num_layers=1, num_single_layers=2, num_attention_heads=heads), device)
    inputs = {
        "hidden_states": noise(device, 1, image, 64),
        "encoder_hidden_states": noise(device, 1, text, 4096),
        "pooled_projections": noise(device, 1, 768),
        "timestep": torch.full((1,), 0.5, dtype=torch.bfloat16, device=device),
        "img_ids": torch.randint(64, (image, 3), device=device).bfloat16(),
        "txt_ids": torch.zeros(text, 3, dtype=torch.bfloat16, device=device),
    }
    return Spec(FirstOutput(net, return_dict=False).eval(), inputs)


def vae(device: str = "cuda", tiny: bool = False) -> Spec:
    """Stable Diffusion's decoder with one layer a block, drawing an image of 512 x 512."""
    kind = importlib.import_module("diffusers.models.autoencoders.vae").Decoder
    widths, side = ((32, 32), 4) if tiny else ((128, 256, 512, 512), 64)
    net = made(lambda: kind(4, 3, ("UpDecoderBlock2D",) * len(widths), widths, layers_per_block=1), device)
    return Spec(net, (noise(device, 1, 4, side, side),))


def efficientnet(device: str = "cuda", tiny: bool = False) -> Spec:
    """EfficientNet-B0, on 24 images."""
    return vision("efficientnet_b0", device, {}, tiny)


def swin(device: str = "cuda", tiny: bool = False) -> Spec:
    """Swin-T, on 24 images."""
    small = {"img_size": 32, "window_size": 4, "embed_dim": 16, "depths": (2, 2), "num_heads": (1, 2)}
    return vision("swin_tiny_patch4_window7_224", device, small, tiny)


def bert_single(device: str = "cuda", tiny: bool = False) -> Spec:
    """BERT-base on one text of 128 tokens, where the host's time counts most. It is not one of the eleven."""
    net = transformer("BertModel", {}, device, TINY, tiny)
    ids = tokens(net, 1, 16 if tiny else 128)
    return Spec(FirstOutput(net).eval(), {"input_ids": ids, "attention_mask": torch.ones_like(ids)})
