"""Models from the libraries that people serve with, as small as they come and with random weights."""

import tokenizers
import torch
import transformers

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *["word", "a", "short", "text", "harbour", "at", "dawn", "lighthouse"]]
VOCABULARY = 32


def tokenizer(**options):
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(WORDS, range(99), strict=False)), "[UNK]"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        "[CLS] $A [SEP]", None, [("[CLS]", 2), ("[SEP]", 3)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="[PAD]", **options)


def _made(kind, **config):
    torch.manual_seed(0)
    return kind(kind.config_class(vocab_size=VOCABULARY, pad_token_id=0, **config)).eval()


def _widths(layers=1):
    return {"hidden_size": 24, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": layers}


def llama(layers=1):
    return _made(transformers.LlamaForCausalLM, eos_token_id=None, **_widths(layers))


def mistral(window):
    sizes = {"sliding_window": window, "num_key_value_heads": 1, **_widths(2)}
    return _made(transformers.MistralForCausalLM, eos_token_id=None, **sizes)


def t5():
    sizes = {"d_model": 24, "d_kv": 12, "d_ff": 48, "num_layers": 1, "num_heads": 2}
    return _made(transformers.T5ForConditionalGeneration, decoder_start_token_id=0, eos_token_id=None, **sizes)


def sentence_transformer(folder):
    from sentence_transformers import SentenceTransformer

    _made(transformers.BertModel, max_position_embeddings=16, **_widths()).save_pretrained(folder)
    tokenizer(model_max_length=16).save_pretrained(folder)
    return SentenceTransformer(str(folder), device="cpu").eval()


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 48}
    sizes = {f"{side}_{name}": size for name, size in sizes.items() for side in ("encoder", "decoder")}
    tokens = {"decoder_start_token_id": 1, "bos_token_id": 1, "eos_token_id": 31, "begin_suppress_tokens": None}
    lengths = {"num_mel_bins": 6, "max_source_positions": 10, "max_target_positions": 32}
    return _made(transformers.WhisperForConditionalGeneration, d_model=24, **sizes, **tokens, **lengths)


def diffusion_pipeline():
    import diffusers

    encoder = _made(transformers.CLIPTextModel, bos_token_id=2, eos_token_id=3, **_widths())
    blocks = {"block_out_channels": (8,), "norm_num_groups": 2, "layers_per_block": 1, "sample_size": 8}
    plain = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "mid_block_type": None}
    unet = diffusers.UNet2DConditionModel(cross_attention_dim=24, attention_head_dim=2, **blocks, **plain).eval()
    vae = diffusers.AutoencoderKL(mid_block_add_attention=False, **blocks).eval()
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    pipe = diffusers.StableDiffusionPipeline(
        vae, encoder, tokenizer(model_max_length=8), unet, scheduler, None, None, None, False
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def prompt(rows, length, padded=False):
    """With `padded`, the last row is padded on the left."""
    mask = torch.ones(rows, length, dtype=torch.long)
    mask[-1, : 2 * padded] = 0
    return {"input_ids": torch.randint(3, VOCABULARY, (rows, length)) * mask, "attention_mask": mask}
