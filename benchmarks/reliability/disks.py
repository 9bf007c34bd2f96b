"""Fills each place that a build writes to, in turn, and runs the build again after each.

python -m benchmarks.reliability.disks [-o benchmarks/results/disks.jsonl]

Each place is a small tmpfs that only this process and its children see, which needs `unshare` and user
namespaces. The journal is kept from run to run, so a run gets further only if the last did no harm.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import kopt
from benchmarks.reliability import kills

DISKS = ("cache", ".kopt", ".kopt/journal", ".kopt/logs", "tmp", "out")
# What is to fail, its disk, and the phase in which that fills up, if it is not full from the start.
CASES = (
    ("a worker's log", ".kopt/logs", None),
    ("the compiler's cache, for the model", "cache", None),
    ("the journal", ".kopt/journal", None),
    ("captured tensors", ".kopt", None),
    ("the compiler's cache, for a candidate", "cache", None),
    ("temporary files, during the proof", "tmp", "proof"),
    ("the staged bundle", "tmp", None),
    ("the bundle", "out", None),
)


def library() -> None:
    tempfile.tempdir = os.environ["TMPDIR"] = os.path.abspath("tmp")
    model, inputs = kills.make()
    try:
        kopt.build(model, inputs, "out/model.kopt")
    except kopt.KoptError as error:
        print(f"kopt: {error}", file=sys.stderr, flush=True)
        os._exit(error.exit_code)


def fill(path: Path) -> None:
    with contextlib.suppress(OSError), path.open("ab", buffering=0) as file:
        while True:
            file.write(bytes(1 << 20))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", default="benchmarks/results/disks.jsonl")
    parser.add_argument("--unshared", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.unshared:
        os.execvp(
            "unshare", ["unshare", "--map-root-user", "--mount", sys.executable, *sys.orig_argv[1:], "--unshared"]
        )
    with kills.scratch() as root, contextlib.ExitStack() as stack, open(args.output, "w") as output:
        folder, failed = root / "build", []
        for name in DISKS:
            (folder / name).mkdir(parents=True)
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", folder / name], check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", str(folder / name)])
        (root / "spec.py").write_text(f"print('Loading')\n{kills.SPEC}")
        (bundle := folder / "out/model.kopt").write_text("old")
        for place, disk, phase in CASES:
            filler = folder / disk / "filler"
            if not phase:
                fill(filler)
            # Only a SPEC's model prints into a log.
            run = kills.Run(kills.command_line if disk == ".kopt/logs" else library, folder)
            if phase:
                run.until(kills.PHASES[phase])
                while not os.waitid(os.P_PID, run.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    fill(filler)  # The build frees room as it goes.
                    time.sleep(0.05)
            code, _ = run.end()
            filler.unlink()
            messages = [line.replace(f"{folder}/", "") for line in run.said.splitlines() if line.startswith("kopt: ")]
            checks = {
                "exit code 5": code == 5,
                "one message": len(messages) == 1 and "Traceback" not in run.said,
                "bundle whole": [path.read_bytes() for path in bundle.parent.iterdir()] == [b"old"],
                "nothing blamed": not any('"failed"' in line for line in kills.journal(folder)),
            }
            row = {"place": place, "exit": code, "said": messages, "journalled": len(kills.journal(folder))}
            failed += (unmet := run.unmet(checks))
            for stream in (output, sys.stdout):
                print(json.dumps(row | {"failed": unmet}), file=stream, flush=True)
        run = kills.Run(library, folder)
        built = run.end()[0] == 0 and kills.proved(bundle, bundle)
        failed += (unmet := run.unmet({"built": built}))
        print(json.dumps({"place": None, "failed": unmet}), file=output)
    print(f"{len(failed)} checks failed.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
