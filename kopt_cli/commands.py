"""The commands. Each imports its part of the library when it runs, so that `--help` and `inspect` need no torch."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from kopt.bundle.schema import GateResult
from kopt.bundle.signing import Signer
from kopt.bundle.stamp import stamp_for
from kopt.bundle.writer import check_writable, sign_bundle
from kopt.errors import ResourceError, SpeedupNotReached, UsageError
from kopt.pipeline import inspection
from kopt.pipeline.doctor import diagnose
from kopt.pipeline.results import Explanation, RegionProfile
from kopt.version import VERSION
from kopt_cli import flags
from kopt_cli.formatting import json_text, printable
from kopt_cli.report.output import make_report, reported
from kopt_cli.text import bundles, results

_T = TypeVar("_T")


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(VERSION, prog_name="kopt")
def cli() -> None:
    """Makes a PyTorch model faster than torch.compile does, and proves it."""


@cli.command(epilog=flags.SPEC_HELP)
@click.option("-o", "output", default="model.kopt", metavar="FILE", help="The bundle to write. Default: model.kopt.")
@flags.spec
@flags.compiling
@flags.vendor
@flags.rules
@flags.gates
@click.option("--require-speedup", type=float, metavar="X", help="Below this speedup, write nothing and exit with 4.")
@click.option("--max-extra-memory", metavar="SIZE", help="The most that prepared weights may take, such as 2GiB.")
@click.option("--from", "start_from", metavar="OLD", help="Also try the replacements of this bundle.")
@flags.precompile
@flags.scale
@flags.agents
@flags.as_json
def build(output: str, as_json: bool, **given: Any) -> int:
    """Optimise a model and write its bundle."""
    spec, options = flags.arguments(given)
    from kopt.pipeline.build import build_bundle

    _print(lambda: build_bundle(spec, output, options), bundles.built, as_json)
    return 0


@cli.command(epilog=flags.SPEC_HELP)
@click.argument("bundle")
@flags.spec
@click.option("--accuracy-only", is_flag=True, help="Skip the speed gate.")
@click.option("--stamp", is_flag=True, help="Add this machine's evidence to a copy of the bundle. Needs -o.")
@click.option("-o", "output", metavar="NEW", help="Where --stamp writes the copy.")
@flags.precompile
@click.option("--key", metavar="PEM", help="The private key with which --stamp signs the copy.")
@click.option("--drop-signature", is_flag=True, help="Let --stamp write an unsigned copy of a signed bundle.")
@flags.as_json
def verify(bundle: str, accuracy_only: bool, stamp: bool, output: str | None, as_json: bool, **given: Any) -> int:
    """Run a bundle's gates again on this machine."""
    if stamp != (output is not None):
        raise UsageError("--stamp and -o NEW go together: --stamp writes a copy of the bundle to NEW.")
    copy = stamp_for(output, given.pop("key"), given.pop("drop_signature"))
    spec, options = flags.arguments(given)
    from kopt.pipeline.verify import verify_bundle

    result = _print(lambda: verify_bundle(spec, bundle, options, accuracy_only, copy), results.verified, as_json)
    return _exit_code(result.passed, result.evidence.gates)


@cli.command()
@click.argument("bundle")
@flags.as_json
def inspect(bundle: str, as_json: bool) -> int:
    """Show a bundle's stitch map and evidence. Runs none of it."""
    _print(lambda: inspection.inspect(bundle), bundles.inspected, as_json)
    return 0


@cli.command()
@click.argument("bundle")
@click.option("-o", "output", metavar="FILE", help="The file to write. Default: report.html, or stdout for --markdown.")
@click.option("--markdown", is_flag=True, help="Give a summary for a pull request instead of the page.")
@flags.as_json
def report(bundle: str, output: str | None, markdown: bool, as_json: bool) -> int:
    """Write a bundle's verdict, sources, evidence and search as one HTML page. Runs none of it."""
    if output is None and not (markdown or as_json):
        output = "report.html"
    _print(lambda: make_report(bundle, output, markdown), reported, as_json)
    return 0


@cli.command()
@click.argument("bundle")
@click.option("--key", required=True, metavar="PEM", help="An Ed25519 private key.")
@click.option("-o", "output", metavar="NEW", help="Where to write the signed bundle. Default: in place.")
@flags.as_json
def sign(bundle: str, key: str, output: str | None, as_json: bool) -> int:
    """Sign a bundle, for kopt.load(..., trusted_keys=...)."""
    check_writable(target := output or bundle)
    sign_bundle(bundle, Signer(key), target)
    _print(lambda: inspection.inspect(target), bundles.signed, as_json)
    return 0


@cli.command(epilog=flags.SPEC_HELP)
@flags.spec
@flags.compiling
@flags.vendor
@flags.rules
@click.option("--region", metavar="ID", help="Print this region's source, as a starting point for a replacement.")
@flags.as_json
def explain(region: str | None, as_json: bool, **given: Any) -> int:
    """Show where a model's time goes, and what a build would try."""
    spec, options = flags.arguments(given)
    from kopt.pipeline.explain import explain

    if region is None:
        _print(lambda: explain(spec, options), results.explained, as_json)
    else:
        _print(lambda: _region(explain(spec, options), region), lambda found: found.source.splitlines(), as_json)
    return 0


@cli.command(epilog=flags.SPEC_HELP)
@flags.spec
@click.argument("candidate")
@flags.compiling
@flags.gates
@click.option("--region", metavar="ID", help="The region that CANDIDATE replaces. Default: the whole graph.")
@flags.as_json
def check(candidate: str, region: str | None, as_json: bool, **given: Any) -> int:
    """Run the gates on one replacement, the Python file CANDIDATE."""
    spec, options = flags.arguments(given)
    from kopt.pipeline.check import check

    render = functools.partial(results.checked, tolerance=options.tolerance)
    result = _print(lambda: check(spec, candidate, region, options), render, as_json)
    return _exit_code(result.passed, result.gates)


@cli.command()
@flags.endpoint
@flags.as_json
def doctor(as_json: bool, **given: Any) -> int:
    """Check this machine's GPU, versions and tools, and the LLM endpoint if there is one."""
    return 0 if _print(lambda: diagnose(given), results.diagnosed, as_json).usable else ResourceError.exit_code


@cli.command()
@click.argument("work_dir", metavar="WORKDIR")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON array instead.")
def trajectories(work_dir: str, as_json: bool) -> int:
    """Print the agents' conversations with their gate results, as JSON Lines."""
    from kopt.pipeline.trajectories import trajectories

    _print(lambda: list(trajectories(work_dir)), lambda found: list(map(json_text, found)), as_json)
    return 0


def _print(work: Callable[[], _T], render: Callable[[_T], list[str]], as_json: bool) -> _T:
    """Does the work and prints its result. Whatever a model or a library prints meanwhile goes to stderr."""
    with contextlib.redirect_stdout(sys.stderr):
        result = work()
    try:
        lines = [json_text(result, indent=2)] if as_json else map(printable, render(result))
        click.echo("".join(f"{line}\n" for line in lines), nl=False)
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. That must not change the exit code, or fail the flush at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return result


def _exit_code(passed: bool, gates: Sequence[GateResult]) -> int:
    failed = {gate.gate for gate in gates if gate.status == "failed"}
    return 0 if passed else SpeedupNotReached.exit_code if failed == {"speed"} else 1


def _region(explanation: Explanation, prefix: str) -> RegionProfile:
    found = [region for region in explanation.regions if region.id.startswith(prefix)]
    if len(found) != 1:
        raise UsageError(f"{len(found)} region ids start with {prefix!r}. Leave out --region to list them all.")
    return found[0]
