"""The entry point, which turns each error into one message and an exit code."""

import atexit
import gc
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from kopt.errors import KoptError, ResourceError, UsageError
from kopt_cli.commands import cli
from kopt_cli.formatting import printable

INTERRUPTED = 130


def main(args: Sequence[str] | None = None) -> NoReturn:
    # Workers hold the tensors. Here, collections would only search torch's modules, as they load and at the exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        sys.exit(cli.main(args, prog_name="kopt", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "kopt"
        _fail(f"{error.format_message()} See `{command} --help`.", UsageError.exit_code)
    except KoptError as error:
        _fail(str(error), error.exit_code)
    except OSError as error:
        _fail(f"{error}. Check the disk and the paths.", ResourceError.exit_code)
    except (click.Abort, KeyboardInterrupt):
        _fail("Interrupted.", INTERRUPTED)


def _fail(message: str, code: int) -> NoReturn:
    click.echo("kopt: " + "\n  ".join(map(printable, message.split("\n"))), err=True)
    sys.exit(code)
