"""The append-only record of job results and LLM replies, from which a build resumes or is replayed.

Each line of journal.jsonl is {"sum":...,"key":...,"kind":...,"value":...}, and `sum` covers the bytes after it. Values
go through the standard json module, which writes Infinity and NaN where msgspec's encoder would write null.
"""

import asyncio
import fcntl
import hashlib
import json
import os
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import msgspec

from kopt.errors import ResourceError

T = TypeVar("T")

FILE = "journal.jsonl"

_MISSING: Any = object()


class _Record(NamedTuple):
    kind: str
    line: bytes

    def decode(self, type: Any) -> Any:
        return msgspec.convert(json.loads(self.line)["value"], type, str_keys=True)


def _seal(body: bytes) -> bytes:
    return b'{"sum":"%s",%s' % (hashlib.sha256(body).hexdigest()[:16].encode(), body)


class Journal:
    """A folder's journal, which several processes may have open.

    A key's answer is its latest record, except that an answer that this object has given or put stays its answer.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self.path = self.folder / FILE
        self._records: dict[str, list[_Record]] = {}
        self._used: dict[str, _Record] = {}
        self._computing: dict[str, asyncio.Future[Exception | None]] = {}
        self._read_to = 0
        self._mutex = threading.RLock()
        with self._disk():
            self.folder.mkdir(parents=True, exist_ok=True)
            ignore = self.folder / ".gitignore"
            if not ignore.exists() or not ignore.stat().st_size:  # A crash may have left it empty.
                ignore.write_text("*\n")
            self._file = self.path.open("a+b", buffering=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        with self._disk():
            self._file.close()

    @staticmethod
    def key(*parts: Any) -> str:
        """A digest of msgspec values. A struct counts with its class's name, as two classes may share fields."""
        named = [(type(part).__qualname__ if isinstance(part, msgspec.Struct) else "", part) for part in parts]
        # The encoder alone would refuse to sort a dict whose keys are not strings.
        plain = msgspec.to_builtins(named, builtin_types=(bytes,), str_keys=True, order="deterministic")
        return hashlib.sha256(msgspec.msgpack.encode(plain)).hexdigest()

    def get(self, key: str, type: type[T] | Any) -> T | None:
        """The key's answer, or None if it has none that decodes as `type`."""
        value = self._find(key, type)
        return None if value is _MISSING else value

    def put(self, key: str, kind: str, value: Any) -> None:
        fields = {"key": key, "kind": kind, "value": msgspec.to_builtins(value, str_keys=True)}
        line = _seal(json.dumps(fields, separators=(",", ":")).encode().removeprefix(b"{"))
        with self._disk():
            fcntl.flock(self._file, fcntl.LOCK_EX)
            try:
                size = self._file.seek(0, os.SEEK_END)
                torn = size > 0 and os.pread(self._file.fileno(), 1, size - 1) != b"\n"
                data = (b"\n" if torn else b"") + line + b"\n"
                while data:
                    data = data[self._file.write(data) :]
            finally:
                fcntl.flock(self._file, fcntl.LOCK_UN)
            self._used[key] = _Record(kind, line)

    def entries(self, kind: str, type: type[T] | Any) -> Iterator[T]:
        """The answers of one kind, one a key, in the order in which the keys were first written."""
        with self._mutex:
            self._catch_up()
            values = [self._choose(key, type, kind) for key in self._records]
        return (value for value in values if value is not _MISSING)

    async def once(self, key: str, kind: str, type: type[T] | Any, compute: Callable[[], Awaitable[T]]) -> T:
        """The key's answer, computed and put if it has none.

        Those who ask meanwhile share the result or the error, and an error is not recorded. If the asker that is
        computing is cancelled, another takes over.
        """
        while (value := self._find(key, type)) is _MISSING:
            if key not in self._computing:
                await self._compute(key, kind, compute)
                return self._used[key].decode(type)  # So that a first run sees just what a replay will.
            if (error := await asyncio.shield(self._computing[key])) is not None:
                raise error
        return value

    async def _compute(self, key: str, kind: str, compute: Callable[[], Awaitable[Any]]) -> None:
        self._computing[key] = asyncio.get_running_loop().create_future()
        failure = None
        try:
            self.put(key, kind, await compute())
        except Exception as error:
            failure = error
            raise
        finally:
            self._computing.pop(key).set_result(failure)

    def _find(self, key: str, type: Any) -> Any:
        with self._mutex:
            self._catch_up()
            return self._choose(key, type)

    def _choose(self, key: str, type: Any, kind: str | None = None) -> Any:
        used = [self._used[key]] if key in self._used else []
        for record in (*used, *reversed(self._records.get(key, []))):
            if kind in (None, record.kind):
                with suppress(msgspec.ValidationError):
                    value = record.decode(type)
                    self._used.setdefault(key, record)
                    return value
        return _MISSING

    def _catch_up(self) -> None:
        """Read the lines written since last time. An unfinished one may still be growing, so it is left for later."""
        with self._disk():
            self._file.seek(self._read_to)
            lines, newline, _ = self._file.readall().rpartition(b"\n")
        self._read_to += len(lines) + len(newline)
        for line in lines.split(b"\n"):
            if line == _seal(line.partition(b",")[2]):
                fields = json.loads(line)
                self._records.setdefault(fields["key"], []).append(_Record(fields["kind"], line))

    @contextmanager
    def _disk(self) -> Iterator[None]:
        try:
            with self._mutex:
                yield
        except OSError as error:
            raise ResourceError(
                f"Could not use the journal {self.path}: {error.strerror}. "
                "Free some space, or choose a writable folder with --work-dir."
            ) from error
