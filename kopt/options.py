"""The options of a build, checked before any long work."""

import difflib
import os
import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from kopt.errors import UsageError

COMPILE_ARGUMENTS = ("mode", "options", "fullgraph", "dynamic")
JSON_OPTIONS = ("compile", "llm_options")
_OWN_FIELDS = ("model", "messages", "tools", "response_format")
_SECRET_FIELD = re.compile(r"api[_-]?key|access[_-]?(key|token)|secret|password|authorization", re.IGNORECASE)
_RULE_WORDS = {"all": None, "none": ()}


class Options(Struct, frozen=True, kw_only=True):
    """docs/reference.md describes each."""

    compile: dict[str, Any] = {}
    frozen: bool = False
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    vendor: Literal["keep", "auto", "all"] = "auto"
    rules: tuple[str, ...] | None = None  # None is all of them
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
    llm_options: dict[str, Any] = {}
    llm_timeout: Annotated[float, Meta(gt=0, le=86_400)] = 900.0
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


def parse_options(given: Mapping[str, Any], origins: Mapping[str, str] = {}) -> Options:
    """Options from keywords. None means the default. `origins` says how an error is to name each value."""
    check_known(given, Options.__struct_fields__, "option")

    def named(name: str) -> str:
        return origins.get(name, f"the option {name}")

    options = Options(**{name: checked(name, value, named(name)) for name, value in given.items() if value is not None})
    if options.require_speedup and not options.speed_gate:
        raise UsageError(
            f"A required speedup ({named('require_speedup')}) needs the speed gate, which {named('speed_gate')} turns "
            "off. Drop one of the two."
        )
    if options.llm_url and options.llm_batch:
        raise UsageError(f"Both {named('llm_url')} and {named('llm_batch')} are ways to get replies. Give one of them.")
    if bool(options.llm_model) != bool(options.llm_url or options.llm_batch):
        alone = next(name for name in ("llm_model", "llm_url", "llm_batch") if getattr(options, name))
        raise UsageError(
            "The agents need --llm-model NAME, and either --llm-url URL or --llm-batch DIR. "
            f"Only {named(alone)} is set: give both."
        )
    return options


def credentials(fields: Mapping[str, Any]) -> list[str]:
    """Those among a request's further fields, at any depth."""
    own = [str(value).removeprefix("Bearer ") for name, value in fields.items() if _SECRET_FIELD.search(name)]
    return own + [found for value in fields.values() if isinstance(value, dict) for found in credentials(value)]


def checked(name: str, value: Any, origin: str, strict: bool = True) -> Any:
    """One option's value in its own type. Unless `strict`, a number or a boolean may be text."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if name == "max_extra_memory" and isinstance(value, str):
        value = _bytes(value, origin)
    if name == "rules" and isinstance(value, str):
        value = _RULE_WORDS.get(value.strip(), [rule.strip() for rule in value.split(",")])
    try:
        value = getattr(msgspec.convert({name: value}, Options, strict=strict), name)
        storable = name not in JSON_OPTIONS or msgspec.json.decode(msgspec.json.encode(value)) == value
    except (msgspec.ValidationError, TypeError) as error:
        cause = str(error).partition(" - at `")[0].replace(" | null", "")
        raise UsageError(f"Bad value for {origin}: {cause}. See docs/reference.md for each option's values.") from None
    if name == "compile":
        check_known(value, COMPILE_ARGUMENTS, "compile argument", f" in {origin}")
    if not storable:
        raise UsageError(f"Bad value for {origin}: JSON cannot store {value!r}. Use only JSON values in it.")
    if name == "llm_options" and (own := [field for field in _OWN_FIELDS if field in value]):
        raise UsageError(f"Bad value for {origin}: kopt fills in the request's {own[0]!r} itself. Leave it out.")
    return value


def check_known(given: Collection[str], names: Collection[str], what: str, where: str = "") -> None:
    for name in sorted(set(given) - set(names)):
        remedy = f"Did you mean {near!r}?" if (near := nearest(name, names)) else f"Known: {', '.join(names)}."
        raise UsageError(f"Unknown {what} {name!r}{where}. {remedy}")


def nearest(name: str, names: Collection[str], cutoff: float = 0.6) -> str | None:
    """Also for a flag's spelling, such as `from` or `no-ncu`."""
    plain = name.lower().replace("-", "_").lstrip("_").removeprefix("no_")
    plain = {"from": "start_from", "compile_option": "compile", "compile_options": "compile"}.get(plain, plain)
    return next(iter(difflib.get_close_matches(plain, names, 1, cutoff)), None)


def _bytes(text: str, origin: str) -> int:
    found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.strip().lower())
    if not found:
        raise UsageError(
            f"Bad value for {origin}: {text!r} is not an amount of memory. Give bytes, or a size such as 512MB or 2GiB."
        )
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))
