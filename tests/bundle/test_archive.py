import errno
import functools
import hashlib
import os
import random
import zipfile

import pytest
from bundles import sample_bundle
from msgspec.structs import replace

import kopt
from kopt.bundle.container import MAX_JSON_BYTES
from kopt.bundle.reader import read_bundle
from kopt.bundle.schema import BuildRecord
from kopt.bundle.writer import check_writable, write_bundle
from kopt.errors import BundleError, ResourceError, UsageError


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.kopt"


def random_bundle(rng):
    def text():
        return "".join(rng.choices('[]{}"\\\n\r\x00 aé\U0001f600', k=rng.randrange(200)))

    bundle = sample_bundle(rng.randrange(5), rng.randrange(4))
    values = [None, True, rng.getrandbits(62), rng.gauss() * 10.0 ** rng.randint(-300, 300), text()]
    extra = [replace(bundle.stitch.replacements[0], id=f"r_{i}", config={text(): v}) for i, v in enumerate(values)]
    stitch = replace(bundle.stitch, model=text(), replacements=(*bundle.stitch.replacements, *extra))
    return replace(
        bundle,
        stitch=stitch,
        sources={each.id: text() for each in stitch.replacements},
        evidence=tuple(replace(bundle.evidence[0], seed=seed) for seed in range(rng.randrange(13))),
        build=BuildRecord(notes=(text(), text())),
    )


def test_a_bundle_reads_back_as_it_was_written(path):
    for seed in range(30):
        bundle = random_bundle(random.Random(seed))
        digest = write_bundle(bundle, path)
        opened = read_bundle(path)
        assert (opened.bundle, opened.format, opened.path) == (bundle, 1, str(path))
        assert opened.sha256 == digest == hashlib.sha256(path.read_bytes()).hexdigest()


def test_the_same_content_gives_the_same_bytes(path):
    bundle = random_bundle(random.Random(0))
    arguments = {"mode": "default", "fullgraph": True}
    first = replace(bundle, stitch=replace(bundle.stitch, compile=arguments))
    second = replace(
        bundle,
        stitch=replace(bundle.stitch, compile=dict(reversed(arguments.items()))),
        sources=dict(reversed(bundle.sources.items())),
    )
    assert write_bundle(first, path) == write_bundle(second, path.with_name("other"))
    with zipfile.ZipFile(path) as archive:
        assert {entry.date_time for entry in archive.infolist()} == {(1980, 1, 1, 0, 0, 0)}


def test_any_truncation_is_refused(path):
    write_bundle(sample_bundle(1), path)
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(BundleError, match="truncated" if size >= 4 else "not a ZIP"):
            read_bundle(path)


def test_any_changed_byte_is_refused_or_changes_nothing(path):
    bundle, rng = sample_bundle(1), random.Random(0)
    write_bundle(bundle, path)
    data = path.read_bytes()
    with path.open("r+b", buffering=0) as file:
        for offset, byte in enumerate(data):
            for flip in (1 << rng.randrange(8), rng.randrange(1, 256)):
                os.pwrite(file.fileno(), bytes([byte ^ flip]), offset)
                try:
                    found = read_bundle(path).bundle
                except BundleError:
                    continue
                assert found == bundle
            os.pwrite(file.fileno(), bytes([byte]), offset)


def test_a_pin_admits_only_its_own_file(path):
    digest = write_bundle(sample_bundle(), path)
    assert read_bundle(path, digest.upper()).sha256 == digest
    for pin in ("0" * 64, digest[:12], ""):
        with pytest.raises(BundleError, match=f"{digest}, not the pinned"):
            read_bundle(path, pin)


def test_a_deep_model_with_many_calls_is_far_within_the_limits(path):
    write_bundle(sample_bundle(layers=200 * 4, calls=50), path)
    assert path.stat().st_size < MAX_JSON_BYTES / 2


@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_bundle_and_no_litter(path, monkeypatch, step, failure):
    digest = write_bundle(sample_bundle(), path)

    def fail(*_):
        raise failure

    monkeypatch.setattr(os, step, fail)
    with pytest.raises(ResourceError if isinstance(failure, OSError) else KeyboardInterrupt):
        write_bundle(sample_bundle(5), path)
    assert read_bundle(path).sha256 == digest
    assert list(path.parent.iterdir()) == [path]


def test_what_the_reader_would_refuse_or_alter_is_not_written(path):
    bundle = sample_bundle()
    infinite = (replace(bundle.stitch.replacements[0], config={"FILL": float("inf")}),)
    for wrong, cause in [
        (replace(bundle, sources={}), "kernels/sum-first.py' is missing"),
        (replace(bundle, sources={"../x": ""}), "does not match"),
        (replace(bundle, sources={"sum-first": "\ud800"}), "cannot be stored"),
        (replace(bundle, stitch=replace(bundle.stitch, replacements=infinite)), "finite"),
    ]:
        with pytest.raises(BundleError, match=cause):
            write_bundle(wrong, path)
    assert not path.exists()


def test_writing_through_a_link_keeps_the_link(path):
    link = path.with_name("latest.kopt")
    link.symlink_to(path)
    assert write_bundle(sample_bundle(), link) == read_bundle(path).sha256
    assert link.is_symlink()


def test_an_unwritable_output_is_found_before_the_build(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in [("", "directory"), ("new/", "directory"), ("a/b", "does not exist"), ("pipe", "special")]:
        with pytest.raises(UsageError, match=cause):
            check_writable(f"{tmp_path}/{name}")
    check_writable(tmp_path / "model.kopt")
    assert os.listdir(tmp_path) == ["pipe"]


@pytest.mark.skipif(os.geteuid() == 0, reason="root can write to any folder")
def test_a_read_only_folder_is_found_before_the_build(tmp_path):
    tmp_path.chmod(0o500)
    with pytest.raises(UsageError, match="permission denied"):
        check_writable(tmp_path / "model.kopt")


def archive_of(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


@pytest.mark.parametrize(
    "make",
    [
        lambda path: path.write_text("import torch\n"),
        lambda path: path.write_bytes(b"PK\x03\x04"),
        lambda path: archive_of(path, {"model/data.pkl": "weights"}),
        lambda path: archive_of(path, {"manifest.json": '{"name": "an extension"}'}),
    ],
)
def test_a_file_that_is_not_a_bundle_is_never_overwritten(path, make):
    make(path)
    before, link = path.read_bytes(), path.with_name("latest.kopt")
    link.symlink_to(path)
    no_model = functools.partial(kopt.build, None, None)  # which is refused later than the path is
    for write in (no_model, functools.partial(write_bundle, sample_bundle())):
        for name in (path, link):
            with pytest.raises(UsageError, match="not a bundle"):
                write(name)
    assert path.read_bytes() == before


@pytest.mark.parametrize("state", ["empty", "cut short", "repacked"])
def test_an_empty_file_or_any_bundle_is_overwritten(path, state):
    digest = write_bundle(sample_bundle(), path)
    if state == "repacked":
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in sorted(archive.namelist())}
        archive_of(path, members)
    else:
        os.truncate(path, 0 if state == "empty" else 100)
    check_writable(path)
    assert write_bundle(sample_bundle(), path) == digest == read_bundle(path).sha256
