"""Much-used architectures at their real widths, with one or two layers, traced as they would be on a GPU in bf16."""

import importlib
from functools import partial
from unittest import mock

import torch
from torch import nn
from torch._dispatch.python import enable_python_dispatcher
from torch.func import functional_call, functionalize

from benchmarks.rehearsal import pretend
from kopt._torch.serving.tracing import trace_ops
from kopt.graph.convert import from_module


def noise(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def tokens(*shape):
    return torch.empty(shape, dtype=torch.int64)


def transformer(name, sizes):
    kind = getattr(importlib.import_module("transformers"), name)
    return kind(kind.config_class(**{"num_hidden_layers": 1} | sizes))


class Step(nn.Module):
    """A token for each sequence, with a static cache whose tensors are arguments."""

    def __init__(self, net, cache):
        super().__init__()
        self.net, self.cache = net, cache

    def forward(self, ids, **state):
        vars(self.cache.layers[0]).update(state, device=ids.device)
        return self.net(ids, past_key_values=self.cache, use_cache=True)[0]


def prefill(name, **sizes):
    return transformer(name, sizes), {"input_ids": tokens(2, 1024), "use_cache": False}


def decode(name, **sizes):
    net = transformer(name, sizes).bfloat16()
    config, cache = net.config, importlib.import_module("transformers").StaticCache(net.config, max_cache_len=1024)
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    cache.early_initialization(4, heads, width, torch.bfloat16, torch.device("meta"))
    state = {name: x for name, x in vars(cache.layers[0]).items() if isinstance(x, torch.Tensor)}
    return Step(net, cache), {"ids": tokens(4, 1), **state}


def text(name, length=512, **sizes):
    return transformer(name, sizes), {"input_ids": tokens(16, length), "attention_mask": tokens(16, length)}


def encoder(name, argument, shape, **sizes):
    return transformer(name, sizes), {argument: noise(*shape)}


def whisper():
    module = importlib.import_module("transformers.models.whisper.modeling_whisper")
    config = module.WhisperConfig(d_model=1280, encoder_layers=1, encoder_attention_heads=20, encoder_ffn_dim=5120)
    return module.WhisperEncoder(config), {"input_features": noise(4, 80, 3000)}


def timm(name, side=224, **sizes):
    return importlib.import_module("timm").create_model(name, **sizes), {"x": noise(32, 3, side, side)}


def diffusion(name, sizes, **shapes):
    module, _, name = f"diffusers.{name}".rpartition(".")
    net = getattr(importlib.import_module(module), name)(**sizes)
    return net, {argument: noise(*shape) for argument, shape in shapes.items()}


def _sizes(width, hidden, heads, groups=None, **others):
    sizes = {"hidden_size": width, "intermediate_size": hidden, "num_attention_heads": heads}
    return sizes | ({"num_key_value_heads": groups} if groups else {}) | others


_LANGUAGE = {
    "llama": ("LlamaModel", _sizes(2048, 8192, 32, 8)),
    "qwen2": ("Qwen2Model", _sizes(1536, 8960, 12, 2)),  # biases on q, k and v
    "qwen3": ("Qwen3Model", _sizes(2560, 9728, 32, 8)),  # norms of q and k
    "gemma2": ("Gemma2Model", {}),  # norms with 1 + weight, on both sides of a layer; a window; heads of 256
    "phi3": ("Phi3Model", {}),  # one weight for q, k and v, and one for gate and up
    "glm4": ("Glm4Model", {}),  # partial, interleaved rotary
    "cohere": ("CohereModel", _sizes(4096, 14336, 32, 8)),  # a layer norm with no bias, spelled out; parallel branches
    "gpt_neox": ("GPTNeoXModel", _sizes(2048, 8192, 16)),  # partial rotary; q, k and v interleaved by head
    "gpt2": ("GPT2Model", {}),  # transposed weights, and a GELU that is spelled out
    "qwen3_moe": ("Qwen3MoeModel", {"experts_implementation": "grouped_mm"}),
    "gpt_oss": ("GptOssModel", {"experts_implementation": "grouped_mm"}),  # attention sinks; experts with biases
}
_PIXELS = "pixel_values", (32, 3, 224, 224)
_TEXT = {"encoder_hidden_states": (1, 512, 4096), "timestep": (1,)}
_UNET = {"block_out_channels": (640,), "layers_per_block": 1, "cross_attention_dim": 2048, "attention_head_dim": 10}
_UNET |= {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "use_linear_projection": True}
_VAE = {"in_channels": 4, "up_block_types": ("UpDecoderBlock2D",) * 2, "block_out_channels": (256, 512)}

# fmt: off
ARCHITECTURES = {
    **{f"{key} {run.__name__}": partial(run, name, **sizes)
       for key, (name, sizes) in _LANGUAGE.items() for run in (prefill, decode)},
    "qwen3_next prefill": partial(prefill, "Qwen3NextModel", layer_types=["full_attention"],
                                  experts_implementation="grouped_mm"),  # queries interleaved with a gate by head
    "bert": partial(text, "BertModel"),
    "modernbert": partial(text, "ModernBertModel", num_hidden_layers=2),
    "t5": partial(text, "T5EncoderModel", d_model=1024, d_ff=2816, num_heads=16, feed_forward_proj="gated-gelu"),
    "mpnet": partial(text, "MPNetModel"),
    "deberta": partial(text, "DebertaV2Model", **_sizes(768, 3072, 12), relative_attention=True,
                       pos_att_type=["p2c", "c2p"], position_buckets=256, share_att_key=True),
    "clip text": partial(text, "CLIPTextModel", 77, **_sizes(768, 3072, 12)),
    "whisper": whisper,
    "wav2vec2": partial(encoder, "Wav2Vec2Model", "input_values", (8, 160_000)),
    "siglip": partial(encoder, "SiglipVisionModel", *_PIXELS, **_sizes(1152, 4304, 16), patch_size=14),
    "dinov2": partial(encoder, "Dinov2Model", *_PIXELS, hidden_size=1536, num_attention_heads=24,
                      use_swiglu_ffn=True),
    "vit": partial(timm, "vit_base_patch16_224", depth=1),
    "eva02": partial(timm, "eva02_small_patch14_224", depth=1),
    "swin": partial(timm, "swin_tiny_patch4_window7_224", depths=(2, 1), num_heads=(3, 6)),
    "convnext": partial(timm, "convnext_tiny", depths=(1, 1, 1, 1)),
    "resnet": partial(timm, "resnet50", layers=(1, 1, 1, 1)),
    "efficientnet": partial(timm, "test_efficientnet"),
    "unet": partial(diffusion, "UNet2DConditionModel", _UNET, sample=(2, 4, 64, 64), timestep=(2,),
                    encoder_hidden_states=(2, 77, 2048)),
    "vae": partial(diffusion, "models.autoencoders.vae.Decoder", _VAE | {"layers_per_block": 0}, sample=(1, 4, 64, 64)),
    "flux": partial(diffusion, "FluxTransformer2DModel", {"num_layers": 1, "num_single_layers": 1}, **_TEXT,
                    hidden_states=(1, 4096, 64), pooled_projections=(1, 768), img_ids=(4096, 3), txt_ids=(512, 3)),
    "sd3": partial(diffusion, "SD3Transformer2DModel", {"num_layers": 1}, **_TEXT, hidden_states=(1, 16, 128, 128),
                   pooled_projections=(1, 2048)),
    "wan": partial(diffusion, "WanTransformer3DModel", {"num_layers": 1, "num_attention_heads": 12, "ffn_dim": 8960},
                   **_TEXT, hidden_states=(1, 16, 4, 64, 64)),
}
# fmt: on


def made(name):
    """The model on the meta device, and its arguments."""
    with torch.device("meta"):
        net, arguments = ARCHITECTURES[name]()
    return net.bfloat16().eval(), arguments


def traced(name):
    """The graph, and the name of each of its inputs. Dynamo gives the same ops, but takes several times as long."""
    net, arguments = made(name)
    data = {key: x for key, x in arguments.items() if isinstance(x, torch.Tensor)}
    weights = dict(net.named_parameters()) | dict(net.named_buffers())

    def run(*tensors):
        given = arguments | dict(zip(data, tensors, strict=False))
        result = functional_call(net, dict(zip(weights, tensors[len(data) :], strict=True)), (), given)
        return result if isinstance(result, torch.Tensor) else result[0]

    likes = [partial(torch.empty, x.shape, dtype=x.dtype, device="cuda:0") for x in (*data.values(), *weights.values())]
    compiling = mock.patch.object(torch.compiler, "_is_compiling_flag", True)
    no_constants = mock.patch("torch.fx.experimental.proxy_tensor.CONSTANT_NUMEL_LIMIT", 0)  # they need a real GPU
    with pretend.h100(), enable_python_dispatcher(), compiling, no_constants:
        module = trace_ops(functionalize(run), likes)
    module.graph.eliminate_dead_code()
    return from_module(module, range(len(data), len(likes)))[0], [*data, *weights]
