"""Results files, which hold one line of JSON for each row. A benchmark resumes by skipping the rows that it finds."""

from pathlib import Path
from typing import TypeVar

import msgspec

R = TypeVar("R", bound=msgspec.Struct)


def read_rows(path: Path, kind: type[R]) -> list[R]:
    """A file that does not exist has none."""
    rows = []
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else [], start=1):
        try:
            rows += [msgspec.json.decode(line, type=kind)] if line.strip() else []
        except msgspec.DecodeError as error:
            raise SystemExit(f"Line {number} of {path} is not a result: {error}. Delete the line.") from None
    return rows


def append_row(path: Path, row: msgspec.Struct) -> None:
    """Starts a new line first if a killed run left half of one."""
    with path.open("ab+") as file:
        file.seek(0)
        ended = file.read()[-1:] in (b"", b"\n")
        file.write((b"" if ended else b"\n") + msgspec.json.encode(row) + b"\n")
