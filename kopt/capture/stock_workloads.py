"""The workloads of an `hf:` SPEC, and the bounds that `--arg` sets on them.

A size's range runs from the least to the largest value that a workload shows, and sizes that always move together
count as one. So each workload visits every corner of its bounds, with and without padding.
"""

import itertools
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import msgspec
import torch
from msgspec import Meta, Struct

from kopt.errors import SpecError

Workload = Callable[[Any], Any]
_Count = Annotated[int, Meta(ge=1)]
_Dtype = Literal["auto", "bfloat16", "float16", "float32"]
_B = TypeVar("_B", bound=Struct)

_LONGEST_INPUT, _NEW_TOKENS = 512, 128
_TYPICAL_NEW_TOKENS = 16  # few, since a build runs the workload about ten times


class Generation(Struct, frozen=True):
    """`generate` on prompts that are padded on the left. None is the default, cut to what the model takes."""

    dtype: _Dtype = "auto"
    max_batch: _Count = 8
    min_prompt: _Count = 2
    max_prompt: _Count | None = None
    max_new_tokens: _Count | None = None
    cache: Literal["static", "dynamic"] = "static"

    def workload(self, model: Any, positions: int | None) -> Workload:
        longest, most_new = self._lengths(positions)
        options: dict[str, Any] = {"pad_token_id": _pad_id(model), "do_sample": False, "disable_compile": True}
        options |= {"cache_implementation": "static"} if self.cache == "static" else {}
        typical, *corners = _shapes(self.max_batch, self.min_prompt, longest)
        # A static cache has its full length from the start, so a few steps stand for them all.
        longest_cache = {"max_cache_len": longest + most_new} if self.cache == "static" else {}
        requests: list[tuple[Any, int]] = [
            (_batch(model, *typical, padding="left") | longest_cache, min(_TYPICAL_NEW_TOKENS, most_new))
        ]
        for (rows, length), padding in itertools.product(corners, (None, "left")):
            # A dynamic cache has its full length only at the end of the longest request.
            whole = self.cache == "dynamic" and (rows, length) == (1, longest)
            requests.append((_batch(model, rows, length, padding), most_new if whole else min(2, most_new)))

        def generate(model: Any) -> list[torch.Tensor]:
            return [model.generate(**batch, min_new_tokens=n, max_new_tokens=n, **options) for batch, n in requests]

        return generate

    def _lengths(self, positions: int | None) -> tuple[int, int]:
        """The longest prompt, and the most new tokens."""
        longest, new = self.max_prompt or max(_LONGEST_INPUT, self.min_prompt), self.max_new_tokens or _NEW_TOKENS
        if positions:
            new = self.max_new_tokens or max(min(new, positions - longest if self.max_prompt else positions // 4), 1)
            longest = self.max_prompt or max(min(longest, positions - new), self.min_prompt)
            if longest + new > positions:
                raise SpecError(
                    f"A prompt of {longest} tokens and {new} new ones need {longest + new} positions, and the model "
                    f"has {positions}. Lower --arg max_prompt or --arg max_new_tokens."
                )
        _check_order("prompt", self.min_prompt, longest)
        return longest, new


class Encoding(Struct, frozen=True):
    """The model's own call on batches that are padded on the right."""

    dtype: _Dtype = "auto"
    max_batch: _Count = 32
    min_length: _Count = 2
    max_length: _Count | None = None

    def workload(self, model: Any, positions: int | None, token_types: bool) -> Workload:
        longest = self.max_length or min(max(_LONGEST_INPUT, self.min_length), positions or _LONGEST_INPUT)
        if positions and longest > positions:
            raise SpecError(f"--arg max_length is {longest}, and the model has {positions} positions. Lower it.")
        _check_order("length", self.min_length, longest)
        shapes = itertools.product(_shapes(self.max_batch, self.min_length, longest), ("right", None))
        batches = [_batch(model, *shape, padding) for shape, padding in shapes]
        for batch in batches if token_types else ():
            batch["token_type_ids"] = torch.zeros_like(batch["input_ids"])

        def encode(model: Any) -> list[Any]:
            return [model(**batch) for batch in batches]

        return encode


def parse_bounds(kind: type[_B], args: Mapping[str, Any]) -> _B:
    for name, value in args.items():
        if name not in kind.__struct_fields__:
            raise SpecError(f"This model takes no --arg {name}. Known: {', '.join(kind.__struct_fields__)}.")
        try:
            msgspec.convert({name: value}, kind)
        except msgspec.ValidationError:
            field = kind.__annotations__[name]
            wanted = f"one of {', '.join(get_args(field))}" if get_origin(field) is Literal else "a positive integer"
            raise SpecError(f"--arg {name} is {value!r}. Give {wanted}.") from None
    return kind(**args)


def _check_order(what: str, least: int, most: int) -> None:
    if least > most:
        raise SpecError(f"min_{what} is {least}, which is over max_{what}, {most}. Set both with --arg.")


def _shapes(max_batch: int, shortest: int, longest: int) -> list[tuple[int, int]]:
    """A typical batch size and length, and then the corners."""
    typical = max(max_batch // 2, min(2, max_batch)), max(longest // 4, shortest)
    return [typical, *itertools.product(sorted({1, max_batch}), sorted({shortest, longest}))]


def _batch(model: Any, rows: int, length: int, padding: str | None) -> dict[str, torch.Tensor]:
    """Random tokens. With padding, the first row is half as long as the batch, and the last of several fills it."""
    tokens = torch.randint(model.config.get_text_config().vocab_size, (rows, length))
    lengths = torch.linspace((length + 1) // 2 if padding else length, length, rows).round()
    mask = torch.arange(length) < lengths[:, None]
    mask = mask.flip(1) if padding == "left" else mask
    batch = {"input_ids": tokens.masked_fill(~mask, _pad_id(model)), "attention_mask": mask.long()}
    return {name: tensor.to(model.device) for name, tensor in batch.items()}


def _pad_id(model: Any) -> int:
    """Many causal models have none, and any token will do under the mask."""
    config = model.config.get_text_config()
    found = getattr(config, "pad_token_id", None)
    return found if isinstance(found, int) and 0 <= found < config.vocab_size else 0
