"""The serving set: eleven calls of real models in bf16, with random weights. Each function is a factory for a SPEC.

Most have fewer layers than their namesakes. Nothing is downloaded. `tiny` shrinks a model until a CPU can build it.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kopt.spec import Call, Spec

_TINY = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2}
_TINY |= {"vocab_size": 256}
_TINY_HEADS = {"num_key_value_heads": 2, "head_dim": 16}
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
_SPECIAL_TOKENS = 5


class FirstOutput(nn.Module):
    """Calls `net` with `settings` besides the call's own keywords, and returns a plain tensor."""

    def __init__(self, net: nn.Module, **settings: Any) -> None:
        super().__init__()
        self.net, self.settings = net, settings

    def forward(self, **inputs: Any) -> Tensor:
        return self.net(**inputs, **self.settings)[0]


class DecodeStep(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, ids: Tensor, cache: Any) -> Tensor:
        # By position, since the releases of transformers name the cache differently.
        return self.net(ids, None, None, cache, use_cache=True, logits_to_keep=1).logits


def llama_decode(device: str = "cuda", tiny: bool = False) -> Spec:
    """Llama 3.2 1B's sizes, on one token."""
    return _decode("LlamaForCausalLM", _LLAMA_1B, 1, device, tiny)


def qwen3_decode(device: str = "cuda", tiny: bool = False) -> Spec:
    """Eight layers of Qwen3 4B, on a token for each of eight sequences."""
    sizes = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 8, "num_key_value_heads": 8}
    return _decode("Qwen3ForCausalLM", _QWEN3 | sizes, 8, device, tiny)


def moe_decode(device: str = "cuda", tiny: bool = False) -> Spec:
    """Four layers of Qwen3 30B-A3B, on one token."""
    sizes = {"hidden_size": 2048, "num_hidden_layers": 4, "num_key_value_heads": 4, "num_experts_per_tok": 8}
    sizes |= {"num_experts": 16 if tiny else 128, "moe_intermediate_size": 32 if tiny else 768}
    return _decode("Qwen3MoeForCausalLM", _QWEN3 | sizes, 1, device, tiny)


def llama_prefill(device: str = "cuda", tiny: bool = False) -> Spec:
    """Six layers of Llama 3.2 1B, on a prompt of 2048 tokens, with logits for the last."""
    net = _transformer("LlamaForCausalLM", _LLAMA_1B | {"num_hidden_layers": 6}, device, _TINY | _TINY_HEADS, tiny)
    ids = _tokens(net, 1, 16 if tiny else 2048)
    return Spec(FirstOutput(net, use_cache=False, logits_to_keep=1).eval(), {"input_ids": ids})


def modernbert(device: str = "cuda", tiny: bool = False) -> Spec:
    """Six layers of ModernBERT-base, on 16 texts that are padded to 1024 tokens."""
    special = {f"{name}_token_id": i for i, name in enumerate(("pad", "bos", "eos", "cls", "sep"))}
    net = _transformer("ModernBertModel", {"num_hidden_layers": 6}, device, _TINY | special, tiny)
    return _padded(net, *((2, 16) if tiny else (16, 1024)))


def roberta(device: str = "cuda", tiny: bool = False, layers: int | None = None) -> Spec:
    """Six layers of RoBERTa-base, on 32 texts that are padded to 256 tokens."""
    depth = {"num_hidden_layers": layers or (2 if tiny else 6)}
    return _padded(_transformer("RobertaModel", depth, device, _TINY | depth, tiny), *((2, 16) if tiny else (32, 256)))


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
    net = _made(lambda: FirstOutput(whisper.WhisperEncoder(config)), device)
    return Spec(net, {"input_features": _noise(device, clips, 128, 2 * positions)})


def flux(device: str = "cuda", tiny: bool = False) -> Spec:
    """One double and two single blocks of FLUX.1, on 4096 image tokens and 512 text tokens."""
    kind = importlib.import_module("diffusers").FluxTransformer2DModel
    heads, image, text = (1, 16, 8) if tiny else (24, 4096, 512)
    net = _made(lambda: kind(num_layers=1, num_single_layers=2, num_attention_heads=heads), device)
    inputs = {
        "hidden_states": _noise(device, 1, image, 64),
        "encoder_hidden_states": _noise(device, 1, text, 4096),
        "pooled_projections": _noise(device, 1, 768),
        "timestep": torch.full((1,), 0.5, dtype=torch.bfloat16, device=device),
        "img_ids": torch.randint(64, (image, 3), device=device).bfloat16(),
        "txt_ids": torch.zeros(text, 3, dtype=torch.bfloat16, device=device),
    }
    return Spec(FirstOutput(net, return_dict=False).eval(), inputs)


def vae(device: str = "cuda", tiny: bool = False) -> Spec:
    """Stable Diffusion's decoder with one layer a block, drawing an image of 512 x 512."""
    kind = importlib.import_module("diffusers.models.autoencoders.vae").Decoder
    widths, side = ((32, 32), 4) if tiny else ((128, 256, 512, 512), 64)
    net = _made(lambda: kind(4, 3, ("UpDecoderBlock2D",) * len(widths), widths, layers_per_block=1), device)
    return Spec(net, (_noise(device, 1, 4, side, side),))


def efficientnet(device: str = "cuda", tiny: bool = False) -> Spec:
    """EfficientNet-B0, on 24 images."""
    return _vision("efficientnet_b0", device, {}, tiny)


def swin(device: str = "cuda", tiny: bool = False) -> Spec:
    """Swin-T, on 24 images."""
    small = {"img_size": 32, "window_size": 4, "embed_dim": 16, "depths": (2, 2), "num_heads": (1, 2)}
    return _vision("swin_tiny_patch4_window7_224", device, small, tiny)


def bert_single(device: str = "cuda", tiny: bool = False) -> Spec:
    """BERT-base on one text of 128 tokens, where the host's time counts most. It is not one of the eleven."""
    net = _transformer("BertModel", {}, device, _TINY, tiny)
    ids = _tokens(net, 1, 16 if tiny else 128)
    return Spec(FirstOutput(net).eval(), {"input_ids": ids, "attention_mask": torch.ones_like(ids)})


def rewinder(call: Call) -> Callable[[], None]:
    """What puts a decode step's cache back where it is now. The same token then overwrites its own keys and values."""
    cache = call.kwargs.get("cache")
    saved = [(layer.cumulative_length, layer.cumulative_length.clone()) for layer in (cache.layers if cache else ())]

    def rewind() -> None:
        for position, value in saved:
            position.copy_(value)

    return rewind


def _decode(name: str, sizes: dict[str, Any], batch: int, device: str, tiny: bool) -> Spec:
    """One step, with a static cache of 2048 tokens that holds 512."""
    net = _transformer(name, sizes, device, _TINY | _TINY_HEADS, tiny)
    filled, length = (8, 16) if tiny else (512, 2048)
    cache = importlib.import_module("transformers").StaticCache(config=net.config, max_cache_len=length)
    step = DecodeStep(net).eval()
    with torch.no_grad():
        step(_tokens(net, batch, filled), cache)
    return Spec(step, {"ids": _tokens(net, batch, 1), "cache": cache})


def _padded(net: Any, batch: int, length: int) -> Spec:
    """Each text fills at least half of its row."""
    ids = _tokens(net, batch, length)
    lengths = torch.randint(length // 2, length + 1, (batch, 1), device=ids.device)
    mask = (torch.arange(length, device=ids.device) < lengths).long()
    return Spec(FirstOutput(net).eval(), {"input_ids": ids, "attention_mask": mask})


def _vision(name: str, device: str, small: dict[str, Any], tiny: bool) -> Spec:
    make = functools.partial(importlib.import_module("timm").create_model, name, **small if tiny else {})
    return Spec(_made(make, device), (_noise(device, *((2, 3, 32, 32) if tiny else (24, 3, 224, 224))),))


def _transformer(name: str, sizes: dict[str, Any], device: str, small: dict[str, int], tiny: bool) -> Any:
    kind = getattr(importlib.import_module("transformers"), name)
    return _made(lambda: kind(kind.config_class(**sizes | (small if tiny else {}))), device)


def _made(make: Callable[[], Any], device: str) -> Any:
    with torch.device(device):
        return make().bfloat16().eval()


def _tokens(net: Any, batch: int, length: int) -> Tensor:
    return torch.randint(_SPECIAL_TOKENS, net.config.vocab_size, (batch, length), device=net.device)


def _noise(device: str, *shape: int) -> Tensor:
    return torch.randn(shape, device=device).bfloat16()
