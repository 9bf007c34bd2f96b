"""The SPEC `hf:NAME`: a causal language model or a text encoder of transformers, loaded without its own code."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from kopt.capture.blame import user_error
from kopt.capture.stock_workloads import Encoding, Generation, parse_bounds
from kopt.errors import SpecError
from kopt.spec import Spec

_FACTORY = "Write a factory that returns the model and a workload, and give file.py:factory as the SPEC."
# An encoder keeps the head that it is served with. A head for pretraining is dropped, as AutoModel does.
_HEADS = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")


def hugging_face_spec(name: str, device: str, args: Mapping[str, Any]) -> Spec:
    transformers = _transformers()
    config = _config(transformers, name)
    architecture = (config.architectures or [config.model_type])[0]
    if _is_causal(transformers, config, architecture):
        generation = parse_bounds(Generation, args)
        model = _model(transformers.AutoModelForCausalLM, name, config, generation.dtype, device)
        # The repository's own settings could ask for beams, stop strings or a decoding method that is remote code.
        model.generation_config = transformers.GenerationConfig()
        return Spec(model, generation.workload(model, _positions(model)))
    if _is_encoder(transformers, config):
        encoding = parse_bounds(Encoding, args)
        head = next((head for head in _HEADS if architecture.endswith(head)), "")
        model = _model(getattr(transformers, f"AutoModel{head}"), name, config, encoding.dtype, device)
        return Spec(model, encoding.workload(model, _positions(model), _takes_token_types(transformers, name, config)))
    raise SpecError(
        f"hf:{name} is a {architecture}, and hf: knows causal language models and text encoders. {_FACTORY}"
    )


def _transformers() -> Any:
    install = "An hf: SPEC needs transformers 5 or later. Run `pip install --upgrade transformers`."
    try:
        import transformers
    except ImportError as error:
        raise SpecError(f"Cannot import transformers: {error}. {install}") from None
    if int(transformers.__version__.partition(".")[0]) < 5:
        raise SpecError(f"This is transformers {transformers.__version__}. {install}")
    return transformers


def _config(transformers: Any, name: str) -> Any:
    try:
        fields, _ = transformers.PreTrainedConfig.get_config_dict(name)
    except (OSError, ValueError) as error:
        raise SpecError(
            f"Cannot read the config of hf:{name}: {user_error(error)}. Check the name or the folder. "
            "A gated or private model needs `hf auth login`."
        ) from error
    if (kind := fields.get("model_type")) not in transformers.CONFIG_MAPPING:
        if "auto_map" in fields:
            raise SpecError(f"hf:{name} needs its repository's own code, which hf: never runs. {_FACTORY}")
        found = f"the model type {kind!r}, which transformers {transformers.__version__} lacks" if kind else "no model"
        raise SpecError(f"The config of hf:{name} names {found}. {_FACTORY}")
    if kernel := next(_hub_kernels(fields), None):
        raise SpecError(f"hf:{name} asks for code from the repository {kernel}, which hf: never runs. {_FACTORY}")
    return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def _hub_kernels(fields: Mapping[str, Any], chosen: bool = False) -> Iterator[str]:
    """transformers downloads and imports an implementation, such as attention's, that a config names as ORG/NAME."""
    for key, value in fields.items():
        chooses = chosen or "_implementation" in key
        if isinstance(value, dict):
            yield from _hub_kernels(value, chooses)
        elif chooses and isinstance(value, str) and "/" in value:
            yield value


def _is_causal(transformers: Any, config: Any, architecture: str) -> bool:
    """By the checkpoint's class, since BERT's config has a causal model too."""
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    return causal is not None and causal.__name__ == architecture and not config.is_encoder_decoder


def _is_encoder(transformers: Any, config: Any) -> bool:
    if config.is_encoder_decoder or getattr(config, "is_decoder", False):
        return False
    return type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING


def _model(auto_class: Any, name: str, config: Any, dtype: str, device: str) -> Any:
    try:
        model = auto_class.from_pretrained(name, config=config, dtype=dtype, trust_remote_code=False, weights_only=True)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise SpecError(
            f"transformers cannot load hf:{name}: {user_error(error)}. "
            "It needs whole weights, as safetensors or as a pickle that holds only tensors."
        ) from error
    return model.to(device).eval()


def _positions(model: Any) -> int | None:
    """The longest sequence that the model takes."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if isinstance(table, torch.nn.Embedding) and table.padding_idx is not None:
        return table.num_embeddings - table.padding_idx - 1  # RoBERTa's positions start after the padding's
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return positions if positions and positions > 0 else None


def _takes_token_types(transformers: Any, name: str, config: Any) -> bool:
    """Production passes whatever the tokenizer returns, and a call with other arguments is not covered."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (ImportError, OSError, TypeError, ValueError):
        return bool(getattr(config, "type_vocab_size", 0) > 1)
    return "token_type_ids" in tokenizer.model_input_names
