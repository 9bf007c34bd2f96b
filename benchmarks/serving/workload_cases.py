"""Four models as people call them, in bf16 with random weights, and how their libraries advise compiling them.

Each function that makes one is also a factory for a SPEC. `tiny` shrinks a model until a CPU can build it.
"""

import importlib
import string
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers

from kopt.spec import Spec

GRAPHS: dict[str, Any] = {"mode": "reduce-overhead"}
# max-autotune, with the settings of "Accelerate inference" in diffusers' docs. torch takes a mode or options, not both.
_AUTOTUNED: dict[str, Any] = {
    "options": {
        "max_autotune": True,
        "triton.cudagraphs": True,
        "coordinate_descent_tuning": True,
        "coordinate_descent_check_all_directions": True,
        "conv_1x1_as_mm": True,
        "epilogue_fusion": False,
    }
}


@dataclass(frozen=True)
class Case:
    """Each of the `baselines` compiles a model, and returns what the workload is given."""

    make: Callable[[str, bool], Spec]
    baselines: Mapping[str, Callable[[Any], Any]]


def llama(device: str = "cuda", tiny: bool = False) -> Spec:
    """Llama 3.2 1B's sizes, generating 64 tokens with a static cache for each of five prompts of 32 to 512 tokens."""
    width, heads, layers, vocabulary = (32, 4, 1, 64) if tiny else (2048, 32, 16, 128_256)
    lengths, new = ((6, 4, 9), 3) if tiny else ((128, 32, 77, 300, 512), 64)
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        num_hidden_layers=layers,
        vocab_size=vocabulary,
        tie_word_embeddings=True,
    )
    model = _made(lambda: transformers.LlamaForCausalLM(config), device)
    prompts = [_ragged(1, length, vocabulary, device) for length in lengths]
    # Rounding may change the tokens, and must not change their number. So each step looks for an end that never comes.
    options = _greedy(new) | {"max_cache_len": max(lengths) + new, "pad_token_id": 0, "eos_token_id": vocabulary}
    return Spec(model, lambda model: [model.generate(**prompt, **options) for prompt in prompts])


def bert(device: str = "cuda", tiny: bool = False) -> Spec:
    """BERT-base, embedding nine padded batches of 4 to 64 texts and of 16 to 512 tokens."""
    small = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = _made(lambda: transformers.BertModel(transformers.BertConfig(**small if tiny else {})), device)
    rows, lengths = ((3, 2, 4), (6, 4, 9)) if tiny else ((32, 4, 64), (135, 16, 512))
    batches = [_ragged(n, length, model.config.vocab_size, device) for n in rows for length in lengths]

    def embed(model: Any, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        mask = batch["attention_mask"][..., None]
        return (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)

    return Spec(model, lambda model: [embed(model, batch) for batch in batches])


def whisper(device: str = "cuda", tiny: bool = False) -> Spec:
    """Whisper small's sizes, generating 64 tokens with a static cache for each of three batches of four clips."""
    width, heads, layers, positions = (32, 2, 1, 8) if tiny else (768, 12, 12, 1500)
    sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.WhisperConfig(d_model=width, max_source_positions=positions, **halves)
    model = _made(lambda: transformers.WhisperForConditionalGeneration(config), device)
    new = 3 if tiny else 64
    options = _greedy(new) | {"min_new_tokens": new}
    clips = [torch.randn(4, config.num_mel_bins, 2 * positions, device=device).bfloat16() for _ in range(3)]
    return Spec(model, lambda model: [model.generate(features, **options) for features in clips])


def diffusion(device: str = "cuda", tiny: bool = False) -> Spec:
    """A small Stable Diffusion, drawing two images of 256 x 256 one after the other, in 20 guided steps each."""
    diffusers = importlib.import_module("diffusers")
    text, layers, size, steps = (32, 1, 16, 2) if tiny else (768, 4, 256, 20)
    widths, vae_widths = ((32, 32), (32, 32)) if tiny else ((320, 640), (128, 256, 512))
    tokens = ["<|startoftext|>", "<|endoftext|>", *(x + end for x in string.ascii_lowercase for end in ("", "</w>"))]
    tokenizer = transformers.CLIPTokenizer({token: i for i, token in enumerate(tokens)}, [], model_max_length=77)
    text_config = transformers.CLIPTextConfig(
        hidden_size=text, intermediate_size=4 * text, num_hidden_layers=layers, num_attention_heads=max(text // 64, 1)
    )

    def unet() -> Any:
        blocks = {f"{way.lower()}_block_types": [f"CrossAttn{way}Block2D"] * len(widths) for way in ("Down", "Up")}
        return diffusers.UNet2DConditionModel(
            sample_size=64, block_out_channels=widths, layers_per_block=1, cross_attention_dim=text, **blocks
        )

    def vae() -> Any:
        return diffusers.AutoencoderKL(
            block_out_channels=vae_widths,
            layers_per_block=1,
            down_block_types=["DownEncoderBlock2D"] * len(vae_widths),
            up_block_types=["UpDecoderBlock2D"] * len(vae_widths),
        )

    pipeline = diffusers.StableDiffusionPipeline(
        vae=_made(vae, device),
        text_encoder=_made(lambda: transformers.CLIPTextModel(text_config), device),
        tokenizer=tokenizer,
        unet=_made(unet, device),
        scheduler=diffusers.DDIMScheduler(clip_sample=False, steps_offset=1),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipeline.set_progress_bar_config(disable=True)
    for part in (pipeline.unet, pipeline.vae):  # as diffusers advises, or each call would lay the weights out again
        part.to(memory_format=torch.channels_last)

    def draw(pipeline: Any, prompt: str) -> torch.Tensor:
        settings = {"height": size, "width": size, "num_inference_steps": steps, "output_type": "pt"}
        return pipeline(prompt, generator=torch.Generator(device).manual_seed(0), **settings).images

    return Spec(pipeline, lambda pipeline: [draw(pipeline, x) for x in ("a red fox", "a harbour")])


def _made(make: Callable[[], Any], device: str) -> Any:
    with torch.device(device):
        return make().bfloat16().eval()


def _ragged(rows: int, length: int, vocabulary: int, device: str) -> dict[str, torch.Tensor]:
    """As a tokenizer pads: the first row is the longest, so a batch of one has no padding."""
    mask = (torch.arange(length) < torch.linspace(length, length // 2, rows)[:, None]).long()
    return {"input_ids": (torch.randint(vocabulary, mask.shape) * mask).to(device), "attention_mask": mask.to(device)}


def _greedy(tokens: int) -> dict[str, Any]:
    return {"max_new_tokens": tokens, "do_sample": False, "cache_implementation": "static"}


def uncompiled(model: Any) -> Any:
    """On a GPU, `generate` would compile its own steps."""
    if hasattr(model, "generation_config"):
        model.generation_config.disable_compile = True
    return model


def _compiled_pipeline(settings: dict[str, Any], pipeline: Any) -> Any:
    pipeline.unet = torch.compile(pipeline.unet, fullgraph=True, **settings)
    pipeline.vae.decode = torch.compile(pipeline.vae.decode, fullgraph=True, **settings)
    return pipeline


# With a static cache, `generate` compiles its own steps. Compiling `forward` by hand fails in transformers 5.17, since
# the cache is then allocated inside a CUDA graph.
_GENERATING = {"compile-auto": lambda model: model}
_DRAWING = {"compile": partial(_compiled_pipeline, _AUTOTUNED), "compile-graphs": partial(_compiled_pipeline, GRAPHS)}
CASES = {
    "llama": Case(llama, _GENERATING),
    "bert": Case(bert, {"compile": torch.compile, "compile-graphs": lambda x: torch.compile(x, **GRAPHS)}),
    "whisper": Case(whisper, _GENERATING),
    "diffusion": Case(diffusion, _DRAWING),
}
