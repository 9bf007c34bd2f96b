import sys
import types

import pytest

from kopt_cli.main import main


@pytest.fixture
def kopt(capsys):
    """Runs the command line in this process."""

    def run(*args):
        with pytest.raises(SystemExit) as caught:
            main([str(arg) for arg in args])
        out, err = capsys.readouterr()
        return types.SimpleNamespace(code=caught.value.code, out=out, err=err)

    return run


@pytest.fixture
def library(monkeypatch):
    """Makes a command's library function print, then return or raise `outcome`. Returns the list of its calls."""

    def stand_in(command, outcome):
        calls = []

        def function(*args):
            calls.append(args)
            print("the model's own output")
            if isinstance(outcome, BaseException):
                raise outcome
            return outcome

        name = f"{command}_bundle" if command in ("build", "verify") else command
        monkeypatch.setitem(sys.modules, f"kopt.pipeline.{command}", types.SimpleNamespace(**{name: function}))
        return calls

    return stand_in
