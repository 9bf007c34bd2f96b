"""Options from flags or keywords, then `KOPT_*` variables, then `[tool.kopt]`. See docs/configuration.md."""

import os
import re
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from kopt.errors import UsageError
from kopt.options import JSON_OPTIONS, Options, check_known, checked, credentials, nearest, parse_options

_OPTIONS = Options.__struct_fields__
_KEYS = (*_OPTIONS, "mode", "device")
_PREFIX = "KOPT_"
_OTHER_VARIABLES = ("api_key", "disable", "lock_dir")
_PATHS = ("work_dir", "start_from", "llm_batch", "memory_file")
_SWITCHES = [name for name, kind in Options.__annotations__.items() if kind is bool]
_WORDS = {"yes": True, "on": True, "no": False, "off": False}
_SECRET_NAME = re.compile(r"(key|token|secret|password|authorization)$", re.IGNORECASE)
_SECRET_IN_URL = re.compile(r"//[^/?#]*@|[?&](?!api-version=)[^=&]*=")
_NO_KEY = "A project file is shared, so it may hold no key. Set KOPT_API_KEY"


@dataclass(frozen=True)
class _Value:
    """`origin` names it in an error. `is_text` means that it came from a variable, and is yet to be parsed."""

    value: Any
    origin: str
    is_text: bool = False


def configure(given: Mapping[str, Any], names: Collection[str] = _OPTIONS, flags: Mapping[str, str] = {}) -> Options:
    """`given` where it is not None, and the configuration for the rest of `names`. Errors call each by its flag."""
    check_known(given, _OPTIONS, "option")
    layers = [{name: found for name, found in layer.items() if _option(name) in names} for layer in _layers().values()]
    layers.append({name: _Value(value, flags.get(name, f"the option {name}")) for name, value in given.items()})
    values: dict[str, Any] = {}
    named: dict[str, str] = {}
    for layer in layers:
        fresh: dict[str, Any] = {}
        for name, found in sorted(layer.items()):  # `mode` comes after `compile`
            if found.value is not None:
                value, option = _parsed(name, found), _option(name)
                fresh[option] = _merged((values | fresh).get(option, {}), value) if option in JSON_OPTIONS else value
                named[option] = found.origin
        overruled = _overruled(fresh)
        values = {name: value for name, value in values.items() if name not in overruled} | fresh
    return parse_options(values, named)


def configured_device() -> str | None:
    """For the commands. A live model is on its device already."""
    for layer in reversed(_layers().values()):
        if found := layer.get("device"):
            if found.value not in ("cpu", "cuda"):
                raise UsageError(f"Bad value for {found.origin}: {found.value!r} is no device. Give cpu or cuda.")
            return str(found.value)
    return None


def origins() -> dict[str, list[str]]:
    """The keys that each source sets, without their values."""
    return {source: sorted(layer) for source, layer in reversed(_layers().items()) if layer}


def _layers() -> dict[str, dict[str, _Value]]:
    """By source, the weakest first."""
    path, table = _nearest_table()
    return {str(path): _from_table(table, path), f"{_PREFIX}* variables": _from_variables()}


def _option(key: str) -> str:
    return "compile" if key == "mode" else key


def _parsed(key: str, found: _Value) -> Any:
    value = found.value
    if key == "mode":
        if not isinstance(value, str):
            raise UsageError(f"Bad value for {found.origin}: {value!r} is not text. Give a mode of torch.compile.")
        return {"mode": value}
    if isinstance(value, str) and not value:
        return {} if key in JSON_OPTIONS else None
    if found.is_text and key in _SWITCHES:
        value = _WORDS.get(value.lower(), value)
    elif found.is_text and key == "devices":
        value = [number.strip() for number in value.split(",")]
    elif found.is_text and key in JSON_OPTIONS:
        try:
            value = msgspec.json.decode(value)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise UsageError(f"Bad value for {found.origin}: {error}. Give a JSON object.") from None
    return checked(key, value, found.origin, strict=not found.is_text)


def _merged(weaker: dict[str, Any], stronger: dict[str, Any]) -> dict[str, Any]:
    options = [arguments.get("options") for arguments in (weaker, stronger)]
    if isinstance(options[0], dict) and isinstance(options[1], dict):
        return weaker | stronger | {"options": options[0] | options[1]}
    return weaker | stronger


def _overruled(fresh: Mapping[str, Any]) -> set[str]:
    """What weaker sources may have set that cannot stand beside these values."""
    rules = {
        "llm_url": fresh.get("llm_batch"),
        "llm_batch": fresh.get("llm_url"),
        "llm_model": fresh.get("llm_url", "") is None and not fresh.get("llm_batch"),
        "require_speedup": fresh.get("speed_gate") is False,
        "speed_gate": fresh.get("require_speedup"),
    }
    return {name for name, applies in rules.items() if applies}


def _from_variables() -> dict[str, _Value]:
    found, known = {}, (*_KEYS, *_OTHER_VARIABLES)
    for variable, text in os.environ.items():
        # A pipeline sets a variable to nothing where its input is missing.
        if not variable.startswith(_PREFIX) or not text.strip():
            continue
        if (key := variable.removeprefix(_PREFIX).lower()) in _KEYS:
            found[key] = _Value(text.strip(), variable, is_text=True)
        # The prefix is not ours alone: Kubernetes sets KOPT_PORT for a service of that name.
        elif key not in known and (near := nearest(key, known, cutoff=0.8)):
            raise UsageError(f"Unknown variable {variable}. Did you mean {_PREFIX}{near.upper()}?")
    return found


def _nearest_table() -> tuple[Path, Any]:
    """From the current folder up to the root of its repository."""
    here = Path.cwd()
    for folder in (here, *here.parents):
        if os.path.isfile(path := folder / "pyproject.toml"):
            tools = _read(path).get("tool")
            if isinstance(tools, dict) and "kopt" in tools:
                return path, tools["kopt"]
        if os.path.exists(folder / ".git"):
            break
    return here, {}


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8, which TOML requires. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}. Correct it, as it may hold [tool.kopt].") from None


def _from_table(table: Any, path: Path) -> dict[str, _Value]:
    where = f"in [tool.kopt] of {path}"
    if not isinstance(table, dict):
        raise UsageError(f"tool.kopt in {path} is not a table. Put its keys under a line [tool.kopt].")
    found: dict[str, _Value] = {}
    for spelt, value in table.items():
        key, origin = spelt.replace("-", "_"), f"{spelt} {where}"
        if key not in _KEYS and _SECRET_NAME.search(key) and not nearest(key, _KEYS, cutoff=0.9):
            raise UsageError(f"Refused {origin}. {_NO_KEY} instead.")
        if key == "llm_url" and _SECRET_IN_URL.search(str(value)):
            raise UsageError(f"Refused {origin}: it has a user name or a query. {_NO_KEY}, or KOPT_LLM_URL.")
        if key == "llm_options" and isinstance(value, dict) and credentials(value):
            raise UsageError(f"Refused {origin}: it has a credential. {_NO_KEY}, or KOPT_LLM_OPTIONS.")
        check_known([key if key in _KEYS else spelt], _KEYS, "key", f" {where}")
        if key in found:
            raise UsageError(f"{key} is set twice {where}, with dashes and with underscores. Keep one.")
        if key in _PATHS and isinstance(value, str) and value:
            value = str(path.parent / os.path.expanduser(value))
        if key == "compile" and isinstance(value, dict) and isinstance(value.get("options"), dict):
            value = value | {"options": _dotted(value["options"])}
        found[key] = _Value(value, origin)
    return found


def _dotted(options: dict[str, Any]) -> dict[str, Any]:
    """TOML reads an unquoted `triton.cudagraphs = true` as a table in a table, and torch wants the dotted name."""
    flat: dict[str, Any] = {}
    for name, value in options.items():
        nested = isinstance(value, dict) and value and "." not in name and not name.endswith("_options")
        flat |= {f"{name}.{inner}": item for inner, item in value.items()} if nested else {name: value}
    return flat
