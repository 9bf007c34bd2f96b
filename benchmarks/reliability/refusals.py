"""Time and peak memory of `kopt inspect` on the costliest files that are over a limit.

python -m benchmarks.reliability.refusals
"""

import concurrent.futures
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from kopt.bundle.container import MAX_BYTES, MAX_JSON_BYTES

MIB = 1 << 20


def archive(path: Path, members: dict[str, bytes], method: int = zipfile.ZIP_STORED) -> None:
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in members.items() if content}
    with zipfile.ZipFile(path, "w", method) as file:
        file.writestr("manifest.json", json.dumps({"format": 1, "kopt": "0", "members": digests}))
        for name, content in members.items():
            file.writestr(name, content)


def write_all(folder: Path) -> None:
    filler = {"precompiled/x": bytes(MAX_BYTES - MAX_JSON_BYTES - MIB)}
    with open(folder / "size", "wb") as file:
        file.truncate(100 * MAX_BYTES)
    archive(folder / "members", dict.fromkeys(map(str, range(1_000_000)), b""))
    archive(folder / "expansion", {"precompiled/x": bytes(1024 * MIB)}, zipfile.ZIP_DEFLATED)
    for name, unit in {"nesting after brackets": b"[]", "nesting after strings": b'"\\""'}.items():
        archive(folder / name, filler | {"stitch.json": unit * ((MAX_JSON_BYTES - MIB) // len(unit)) + b"[" * 40})


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        with concurrent.futures.ProcessPoolExecutor(1) as writer:  # a child's peak starts at its parent's size
            writer.submit(write_all, Path(folder)).result()
        for path in sorted(Path(folder).iterdir()):
            start = time.perf_counter()
            child = subprocess.Popen([sys.executable, "-m", "kopt_cli", "inspect", path], stderr=subprocess.DEVNULL)
            _, status, usage = os.wait4(child.pid, 0)
            seconds, code = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
            cpu, peak = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6
            print(f"{path.name}: exit {code}, {seconds:.2f} s ({cpu:.2f} s of CPU), {peak:.0f} MB")


if __name__ == "__main__":
    main()
