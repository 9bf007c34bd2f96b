"""The options of a build, checked before any long work."""

import difflib
import os
import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from kopt.errors import UsageError

COMPILE_ARGUMENTS = ("mode", "options", "fullgraph", "dynamic")


class Options(Struct, frozen=True, kw_only=True):
    """docs/reference.md describes each."""

    compile: dict[str, Any] = {}
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    vendor: Literal["keep", "auto", "all"] = "auto"
    speed_gate: bool = True
    tolerance: Annotated[float, Meta(gt=0, lt=1)] | None = None
    require_speedup: Annotated[float, Meta(gt=0)] | None = None
    max_extra_memory: Annotated[int, Meta(ge=0)] | None = None
    start_from: str | None = None
    precompile: bool = False
    work_dir: str | None = None
    workers: Annotated[int, Meta(ge=1)] | None = None
    devices: Annotated[tuple[Annotated[int, Meta(ge=0)], ...], Meta(min_length=1)] | None = None
    ray: str | None = None
    job_timeout: Annotated[float, Meta(gt=0)] = 300.0
    quiet: bool = False
    llm_url: str | None = None
    llm_model: str | None = None
    llm_batch: str | None = None
    iterations: Annotated[int, Meta(ge=0)] = 5
    plans: Annotated[int, Meta(ge=1)] = 4
    attempts: Annotated[int, Meta(ge=1)] = 4
    beam_width: Annotated[int, Meta(ge=1)] = 4
    memory: bool = True
    memory_file: str | None = None
    ncu: bool = True
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_time: Annotated[float, Meta(gt=0)] | None = None
    concurrency: Annotated[int, Meta(ge=1)] = 8


def parse_options(given: dict[str, Any]) -> Options:
    """Options from keywords. None means the default."""
    _known(given, Options.__struct_fields__, "option")
    values = {name: value for name, value in given.items() if value is not None}
    values |= {name: os.fspath(value) for name, value in values.items() if isinstance(value, os.PathLike)}
    if isinstance(values.get("max_extra_memory"), str):
        values["max_extra_memory"] = _bytes(values["max_extra_memory"])
    try:
        options = msgspec.convert(values, Options)
        stored = msgspec.json.decode(msgspec.json.encode(options.compile))
    except (msgspec.ValidationError, TypeError) as error:
        raise UsageError(f"Bad option: {error}. See docs/reference.md for each option's values.") from None
    _known(options.compile, COMPILE_ARGUMENTS, "compile argument")
    if stored != options.compile:
        raise UsageError(f"compile={options.compile!r} cannot be stored in a bundle. Use only JSON values in it.")
    if options.require_speedup and not options.speed_gate:
        raise UsageError("require_speedup needs the speed gate, which is turned off. Drop one of the two.")
    if options.llm_url and options.llm_batch:
        raise UsageError("--llm-url and --llm-batch are two ways to get replies. Give one of them.")
    if bool(options.llm_model) != bool(options.llm_url or options.llm_batch):
        raise UsageError("The agents need --llm-model NAME, and either --llm-url URL or --llm-batch DIR. Give both.")
    return options


def _bytes(text: str) -> int:
    found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.strip().lower())
    if not found:
        raise UsageError(f"{text!r} is not an amount of memory. Give bytes, or a size such as 512MB or 2GiB.")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))


def _known(given: dict[str, Any], names: tuple[str, ...], what: str) -> None:
    for name in given.keys() - set(names):
        nearest = difflib.get_close_matches(name, names, n=1)
        remedy = f"Did you mean {nearest[0]!r}?" if nearest else f"Known: {', '.join(names)}."
        raise UsageError(f"Unknown {what} {name!r}. {remedy}")
