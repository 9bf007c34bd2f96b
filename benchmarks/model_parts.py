"""Making real models in bf16 from their configs, with random weights, and the calls that serve them."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kopt.spec import Call, Spec

TINY = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2}
TINY |= {"vocab_size": 256}
TINY_HEADS = {"num_key_value_heads": 2, "head_dim": 16}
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


def rewinder(call: Call) -> Callable[[], None]:
    """What puts a decode step's cache back where it is now. The same token then overwrites its own keys and values."""
    cache = call.kwargs.get("cache")
    saved = [(layer.cumulative_length, layer.cumulative_length.clone()) for layer in (cache.layers if cache else ())]

    def rewind() -> None:
        for position, value in saved:
            position.copy_(value)

    return rewind


def decode(name: str, sizes: dict[str, Any], batch: int, device: str, tiny: bool) -> Spec:
    """One step, with a static cache of 2048 tokens that holds 512."""
    net = transformer(name, sizes, device, TINY | TINY_HEADS, tiny)
    filled, length = (8, 16) if tiny else (512, 2048)
    cache = importlib.import_module("transformers").StaticCache(config=net.config, max_cache_len=length)
    step = DecodeStep(net).eval()
    with torch.no_grad():
        step(tokens(net, batch, filled), cache)
    return Spec(step, {"ids": tokens(net, batch, 1), "cache": cache})


def padded(net: Any, batch: int, length: int) -> Spec:
    """Each text fills at least half of its row."""
    ids = tokens(net, batch, length)
    lengths = torch.randint(length // 2, length + 1, (batch, 1), device=ids.device)
    mask = (torch.arange(length, device=ids.device) < lengths).long()
    return Spec(FirstOutput(net).eval(), {"input_ids": ids, "attention_mask": mask})


def vision(name: str, device: str, small: dict[str, Any], tiny: bool) -> Spec:
    make = functools.partial(importlib.import_module("timm").create_model, name, **small if tiny else {})
    return Spec(made(make, device), (noise(device, *((2, 3, 32, 32) if tiny else (24, 3, 224, 224))),))


def transformer(name: str, sizes: dict[str, Any], device: str, small: dict[str, int], tiny: bool) -> Any:
    kind = getattr(importlib.import_module("transformers"), name)
    return made(lambda: kind(kind.config_class(**sizes | (small if tiny else {}))), device)


def made(make: Callable[[], Any], device: str) -> Any:
    with torch.device(device):
        return make().bfloat16().eval()


def tokens(net: Any, batch: int, length: int) -> Tensor:
    return torch.randint(_SPECIAL_TOKENS, net.config.vocab_size, (batch, length), device=net.device)


def noise(device: str, *shape: int) -> Tensor:
    return torch.randn(shape, device=device).bfloat16()
