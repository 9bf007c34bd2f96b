"""Fuzz targets for the parsers of outside input. Each must end in a result or in its own error class.

pip install atheris
PYTHONPATH=.:tests python tests/fuzz/fuzz_targets.py bundle|members|values|ncu|batch -max_total_time=60
"""

import contextlib
import hashlib
import json
import sys
import tempfile
from pathlib import Path

NAMES = ("stitch.json", "evidence/0.json", "evidence/build.json", "kernels/sum-first.py", "signature", "manifest.json")


def bundle(data):
    """Reads, and renders as `kopt inspect` does."""
    from kopt import BundleError, inspect
    from kopt.bundle.allowlist import check_source
    from kopt.bundle.reader import read_bundle
    from kopt.errors import ReplacementError
    from kopt_cli.formatting import json_text, printable
    from kopt_cli.text.bundles import inspected

    with tempfile.NamedTemporaryFile() as file, contextlib.suppress(BundleError, ReplacementError):
        Path(file.name).write_bytes(data)
        found = inspect(file.name)
        "".join([*map(printable, inspected(found)), json_text(found)]).encode()
        for source in read_bundle(file.name).bundle.sources.values():
            check_source(source)


def members(data):
    """The first byte picks a member and the rest is its content, under checksums that agree."""
    from kopt.bundle.writer import pack

    name, content = NAMES[sum(data[:1]) % len(NAMES)], _sample()
    content[name] = data[1:]
    if name != "manifest.json":
        digests = {name: hashlib.sha256(content[name]).hexdigest() for name in NAMES[:4]}
        content["manifest.json"] = json.dumps({"format": 1, "kopt": "0", "members": digests}).encode()
    bundle(pack(content))


def values(data):
    """Sound JSON with other values in it, which gets past the schema to the checks and the rendering."""
    name, parts = NAMES[sum(data[:1]) % 3], data[1:].split(b"\0")
    document = json.loads(_sample()[name])
    places = list(_places(document))
    for part in filter(None, parts):
        holder, key = places[part[0] % len(places)]
        try:
            holder[key] = json.loads(part[1:])
        except (ValueError, RecursionError):
            holder[key] = part[1:].decode(errors="replace")
    with contextlib.suppress(RecursionError):
        members(bytes([NAMES.index(name)]) + json.dumps(document).encode())


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


def ncu(data):
    import msgspec

    from kopt.profile.ncu import NcuFailed, parse
    from kopt.profile.schema import KernelCounters

    with contextlib.suppress(NcuFailed):
        kernels = parse(data.decode(errors="replace"))
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(kernels), type=tuple[KernelCounters, ...]) == kernels


def batch(data):
    from kopt.agents.endpoint.batch import RESULTS, Batch, taken_reply
    from kopt.agents.endpoint.chat import Question
    from kopt.agents.endpoint.replies import to_reply
    from kopt.options import Options
    from kopt.pipeline.session.journal import Journal

    class Silent:
        def warn(self, words):
            words.encode()

    with tempfile.TemporaryDirectory() as folder, Journal(Path(folder, "journal")) as journal:
        Path(folder, RESULTS).write_bytes(data)
        Batch(Options(llm_batch=folder, llm_model="model"), journal, ["a-secret-key"], Silent()).take_results()
        if reply := taken_reply(journal, "a"):
            to_reply(reply, Question((), ()))


def _sample():
    from bundles import sample_bundle

    from kopt.bundle.writer import to_members

    return to_members(sample_bundle(layers=2))


def seeds(target):
    from kopt.bundle.writer import pack

    call = {"id": "c", "type": "function", "function": {"name": "submit", "arguments": '{"source": "x"}'}}
    message = {"role": "assistant", "content": "<think>a</think><tool_call>{}</tool_call>", "tool_calls": [call]}
    body = {"choices": [{"message": message, "finish_reason": "stop"}], "usage": {"prompt_tokens": 12}}
    results = [
        {"response": {"status_code": 200, "body": body}},
        {"response": {"status_code": 400, "body": [{"error": {"code": 429, "details": [{"retryDelay": "2s"}]}}]}},
        {"error": {"code": "batch_expired", "message": "maximum context length"}},
    ]
    odd = [
        b"[]",
        b"{}",
        b"0",
        b"-1",
        b"1e308",
        b"9" * 400,
        b"null",
        b'"n"',
        b'[{"name":"n","min":1,"max":2}]',
        b"[0,0]",
    ]
    table = (Path(__file__).parents[1] / "fixtures/ncu-details.csv").read_bytes().splitlines(keepends=True)
    return {
        "bundle": [pack(_sample())],
        "members": [bytes([i]) + _sample().get(name, b'{"algorithm":"ed25519"}') for i, name in enumerate(NAMES)],
        "values": [bytes([i % 3, 1 + 7 * i]) + text for i, text in enumerate(odd * 3)],
        "ncu": [table[0] + b"".join(table[start : start + 12]) for start in range(1, len(table), 12)],
        "batch": [json.dumps({"custom_id": "a"} | result).encode() for result in results],
    }[target]


if __name__ == "__main__":
    import atheris

    target = globals()[sys.argv[1]]
    with atheris.instrument_imports(include=["kopt", "kopt_cli"]), tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds(sys.argv[1])):
            target(seed)
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([sys.argv[0], corpus, *sys.argv[2:]], target)
        atheris.Fuzz()
