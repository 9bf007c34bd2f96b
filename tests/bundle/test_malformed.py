"""Each way that a file can be malformed is refused by name."""

import hashlib
import json
import os
import stat
import tracemalloc
import zipfile

import pytest
from bundles import sample_bundle
from msgspec import structs

from kopt.bundle import container
from kopt.bundle.container import MAX_BYTES, MAX_MEMBERS, MAX_NESTING
from kopt.bundle.reader import read_bundle
from kopt.bundle.writer import pack, to_members
from kopt.errors import BundleError

MEMBERS = to_members(sample_bundle())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.kopt"


def write(path, changes=None, unlisted=(), version=1, method=zipfile.ZIP_DEFLATED):
    """The sample with members changed, or removed by None, under a manifest that agrees."""
    members = {name: content for name, content in (MEMBERS | (changes or {})).items() if content is not None}
    del members["manifest.json"]
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in members.items()}
    with zipfile.ZipFile(path, "w", method) as archive:
        archive.writestr("manifest.json", json.dumps({"format": version, "kopt": "9", "members": digests}))
        for name, content in (*members.items(), *unlisted):
            archive.writestr(name, content)
    return path


def edited(name, old, new):
    assert old in MEMBERS[name]
    return {name: MEMBERS[name].replace(old, new, 1)}


def refusal(path):
    with pytest.raises(BundleError) as caught:
        read_bundle(path)
    assert str(path) in str(caught.value)
    return str(caught.value).replace(str(path), "")


def test_what_is_no_archive_is_refused(path):
    assert "does not exist" in refusal(path)
    assert "directory" in refusal(path.parent)
    path.write_text("version https://git-lfs")
    assert "not a ZIP archive: it starts with b'version" in refusal(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data.pkl", "")
    assert "'manifest.json' is missing" in refusal(path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"stitch.json": None}, "'stitch.json' is missing"),
        ({"kernels/sum-first.py": None}, "'kernels/sum-first.py' is missing"),
        ({"kernels/other.py": b""}, "'kernels/other.py' is not one that"),
        ({"evidence/2.json": MEMBERS["evidence/0.json"]}, "'evidence/1.json' is missing"),
        ({"kernels/sum-first.py": b"\xff"}, "not UTF-8"),
        ({"kernels/sum-first.py": b"#" * (2 << 20)}, "the limit is 1,048,576"),
        ({"stitch.json": b"{"}, "does not fit the schema"),
        (edited("stitch.json", b"example", b"\xff"), "does not fit the schema"),
        (edited("evidence/0.json", b'"passed"', b'"fine"'), "$.gates[0].status"),
        (edited("stitch.json", b'"replacement":"sum-first"', b'"replacement":"x"'), "'x', which is no replacement"),
        (edited("stitch.json", b'"id":"sum-first"', b'"id":"Sum.py"'), "'Sum.py' does not match"),
        (edited("stitch.json", b'"id":"sum-first"', b'"id":"sum\\n"'), "does not match"),
        (edited("stitch.json", b'"nodes":[2', b'"nodes":[-2'), "node -2"),
        (edited("stitch.json", b'"mode"', b'"backend"'), "compile argument is not allowed"),
        (edited("stitch.json", b'"reduce-overhead"', b"[]"), "compile argument is not allowed"),
        (edited("evidence/0.json", b'"call":0', b'"call":1'), "names call 1"),
        *[({name: b""}, "escapes") for name in ("../x", "/x", "precompiled/../../x", "a\\b", "C:x")],
    ],
)
def test_a_malformed_member_is_refused(path, changes, cause):
    assert cause in refusal(write(path, changes))


def test_two_replacements_cannot_share_an_id(path):
    stitch = json.loads(MEMBERS["stitch.json"])
    stitch["replacements"] *= 2
    assert "must be unique" in refusal(write(path, {"stitch.json": json.dumps(stitch).encode()}))


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_unlisted_duplicate_and_linked_members_are_refused(path):
    link = zipfile.ZipInfo("precompiled/x")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    assert "'extra' is not listed" in refusal(write(path, unlisted=[("extra", b"")]))
    assert "duplicate member 'stitch.json'" in refusal(write(path, unlisted=[("stitch.json", b"{}")]))
    assert "is a link" in refusal(write(path, unlisted=[(link, b"target")]))
    assert "compression method 12" in refusal(write(path, method=zipfile.ZIP_BZIP2))


def test_an_altered_member_is_refused(path):
    path.write_bytes(pack(MEMBERS | edited("kernels/sum-first.py", b"sum", b"max")))
    assert "'kernels/sum-first.py' was altered" in refusal(path)


def test_a_newer_format_is_refused_before_the_rest_is_parsed(path):
    path.write_bytes(pack({"manifest.json": b'{"format": 3, "members": []}', "new/thing": b""}))
    assert "newer format 3" in refusal(path)
    assert "formats start at 1" in refusal(write(path, version=0))


def test_unknown_fields_are_ignored_and_precompiled_members_stay_bytes(path):
    changes = edited("stitch.json", b"{", b'{"later":[{}],') | {"precompiled/sm_90.bin": b"\x80"}
    expected = structs.replace(sample_bundle(), precompiled={"sm_90.bin": b"\x80"})
    assert read_bundle(write(path, changes)).bundle == expected


@pytest.mark.parametrize("chunk", [1, 7, 1 << 20])
def test_nesting_is_limited_and_brackets_in_strings_do_not_count(path, monkeypatch, chunk):
    monkeypatch.setattr(container, "_CHUNK", chunk)

    def nested(depth):
        text = json.dumps(['\\"' + "[" * 40 + "\\", "]" * 40]).encode()
        return {"evidence/build.json": b'{"a":%b,"b":%b}' % (text, b"[" * (depth - 1) + b"]" * (depth - 1))}

    assert read_bundle(write(path, nested(MAX_NESTING))).bundle.build.notes == ()
    assert "nesting" in refusal(write(path, nested(MAX_NESTING + 1)))


def test_a_file_over_a_limit_is_refused_without_being_expanded(path):
    def cheap_refusal():
        tracemalloc.start()
        try:
            message = refusal(path)
            assert tracemalloc.get_traced_memory()[1] < 16 << 20
        finally:
            tracemalloc.stop()
        return message

    write(path, unlisted=[(str(n), b"") for n in range(MAX_MEMBERS)], method=zipfile.ZIP_STORED)
    assert "member count" in cheap_refusal()
    os.truncate(path, MAX_BYTES + 1)
    assert "its size in bytes" in cheap_refusal()
    write(path, {"stitch.json": b" " * (32 << 20)})
    assert "size of its JSON" in cheap_refusal()
    write(path, {"precompiled/x": bytes(64 << 20), "stitch.json": b"[]" * (15 << 20) + b"[" * 40})
    assert "nesting" in cheap_refusal()
    for declared, cause in [(MAX_BYTES, "expanded size"), (10, "damaged")]:
        with zipfile.ZipFile(path, "a") as archive:
            archive.getinfo("stitch.json").file_size = declared
            archive.comment = b"makes zipfile write its directory again"
        assert cause in cheap_refusal()
