"""The flags that commands share, and their translation into the library's arguments."""

from collections.abc import Callable
from typing import Any

import click
import msgspec

from kopt.config import configure, configured_device
from kopt.options import Options
from kopt.spec import SpecRef

Decorator = Callable[[Any], Any]

SPEC_HELP = """\b
SPEC is one of:
  hf:ORG/NAME, hf:FOLDER    a causal language model or a text encoder of transformers
  model.pt2                 a program that torch.export.save wrote
  file.py:factory           a function that returns (model, inputs) or a kopt.Spec
  package.module:factory    the same, in a module
  file.py                   a file with Model, get_inputs and get_init_inputs
  example:NAME              a built-in example, such as example:encoder

Options come from flags, then from variables such as KOPT_WORK_DIR, then from [tool.kopt] in pyproject.toml."""


def _pairs(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> dict[str, Any]:
    pairs: dict[str, Any] = {}
    for pair in given:
        key, equals, text = pair.partition("=")
        if not key or not equals:
            raise click.BadParameter(f"{pair!r} is not of the form KEY=VALUE.")
        try:
            pairs[key] = msgspec.json.decode(text)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            pairs[key] = text
    return pairs


def _numbers(context: click.Context, parameter: click.Parameter, given: str | None) -> tuple[int, ...] | None:
    try:
        return None if given is None else tuple(map(int, given.split(",")))
    except ValueError:
        raise click.BadParameter(f"{given!r} is not a list of GPU numbers, such as 0,1.") from None


def _flag_group(*decorators: Decorator) -> Decorator:
    def apply(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


_PAIRS: dict[str, Any] = {"multiple": True, "metavar": "KEY=VALUE", "callback": _pairs}

# A flag that is not given is None, which leaves it to kopt.config, and each default in one place: kopt.options.
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
spec = _flag_group(
    click.argument("spec"),
    click.option("--device", type=click.Choice(["cpu", "cuda"]), help="Where to run. Default: the GPU, if any."),
    click.option("--arg", "args", **_PAIRS, help="A keyword for SPEC, such as a factory's. VALUE is JSON or text."),
    click.option("--seed", type=int, help="Seeds the gates' draws. Default: 0."),
    click.option("--work-dir", metavar="DIR", help="Holds the journal, from which a build resumes. Default: .kopt."),
    click.option("--workers", type=int, help="The most worker processes to use."),
    click.option("--job-timeout", type=float, metavar="SECONDS", help="The time limit of a job. Default: 300."),
    click.option("--quiet/--no-quiet", default=None, help="Print no progress."),
)
compiling = _flag_group(
    click.option("--mode", help="torch.compile's mode, for the baseline and the bundle alike."),
    click.option("--compile-option", "compile_options", **_PAIRS, help="One of torch.compile's options."),
    click.option("--frozen/--live", default=None, help="Prepare weights once, for kopt.load(..., frozen=True)."),
)
vendor = click.option(
    "--vendor",
    type=click.Choice(["keep", "auto", "all"]),
    help="Which library calls to try replacing: none, those far from their floor (the default), or all.",
)
rules = click.option("--rules", metavar="NAME,NAME", help="Which rules to try: these, none, or all (the default).")
scale = _flag_group(
    click.option("--devices", metavar="N,N", callback=_numbers, help="This machine's GPUs to spread candidates over."),
    click.option("--ray", metavar="ADDRESS", help="A Ray cluster to spread candidates over."),
)
precompile = click.option("--precompile/--no-precompile", default=None, help="Put compiled code in the bundle.")
gates = _flag_group(
    click.option("--tolerance", type=float, help="Also pass what is allclose within this tolerance: a looser rule."),
    click.option("--no-speed-gate/--speed-gate", default=None, help="Keep what is accurate, even if it is not faster."),
)
endpoint = _flag_group(
    click.option("--llm-url", metavar="URL", help="An OpenAI-compatible endpoint, which turns the agents on."),
    click.option("--llm-model", metavar="NAME", help="The model to ask."),
    click.option("--llm-option", "llm_options", **_PAIRS, help="A further field of requests. VALUE is JSON or text."),
    click.option("--llm-timeout", type=float, metavar="SECONDS", help="How long a reply may be silent. Default: 900."),
)
agents = _flag_group(
    endpoint,
    click.option("--llm-batch", metavar="DIR", help="Exchange requests and replies through batch files instead."),
    click.option("--iterations", type=int, help="Rounds of plans for each region. Default: 5."),
    click.option("--plans", type=int, help="Plans in each round. Default: 4."),
    click.option("--attempts", type=int, help="Tries at each plan, with the errors fed back. Default: 4."),
    click.option("--beam-width", type=int, help="Candidates kept between rounds. Default: 4."),
    click.option(
        "--no-memory/--memory", default=None, help="Give the agents no experience or guidelines, and record none."
    ),
    click.option("--memory-file", metavar="FILE", help="The cross-run memory. Default: ~/.cache/kopt/memory.json."),
    click.option("--no-ncu/--ncu", default=None, help="Do not profile with Nsight Compute."),
    click.option("--max-tokens", type=int, help="Ask nothing more once this many tokens are used."),
    click.option("--max-time", type=float, metavar="SECONDS", help="Ask nothing more after this long."),
    click.option("--concurrency", type=int, help="The most requests in flight. Default: 8."),
)


def arguments(flags: dict[str, Any]) -> tuple[SpecRef, Options]:
    """A command takes from the configuration only the options that it has flags for."""
    rest = dict(flags)
    reference = SpecRef(rest.pop("spec"), rest.pop("device") or configured_device(), rest.pop("args"))
    if "mode" in rest:
        compile_arguments = {"mode": rest.pop("mode"), "options": rest.pop("compile_options")}
        rest["compile"] = {name: value for name, value in compile_arguments.items() if value} or None
    for name in ("speed_gate", "memory", "ncu"):
        if f"no_{name}" in rest:
            rest[name] = None if (off := rest.pop(f"no_{name}")) is None else not off
    context = click.get_current_context()
    # Compiled code goes into a bundle, and `verify` writes none without --stamp.
    names = rest.keys() - ({"precompile"} if context.params.get("stamp") is False else set())
    spelt = {str(flag.name).removeprefix("no_"): flag.opts[0] for flag in context.command.params}
    return reference, configure(rest, names, spelt)
