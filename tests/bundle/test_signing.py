import random
import sys
import zipfile

import pytest
import torch
from bundles import sample_bundle
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from msgspec.structs import replace

import kopt
from kopt.bundle import members
from kopt.bundle.reader import read_bundle
from kopt.bundle.signing import Signer, public_keys
from kopt.bundle.stamp import stamp_for
from kopt.bundle.writer import pack, to_members, write_bundle
from kopt_cli.main import main


def pair(key, encryption=None):
    private = key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, encryption or pem.NoEncryption())
    return private, key.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)


(PRIVATE, PUBLIC), (OTHER_PRIVATE, OTHER_PUBLIC) = (
    pair(ed25519.Ed25519PrivateKey.from_private_bytes(bytes([n]) * 32)) for n in (1, 2)
)


@pytest.fixture
def signed(tmp_path):
    write_bundle(sample_bundle(), tmp_path / "model.kopt", Signer(PRIVATE))
    return tmp_path / "model.kopt"


def contents(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def forge(path):
    """Another source, under a manifest that agrees with it and the old signature."""
    forged = to_members(replace(sample_bundle(), sources={"sum-first": "def run(x, w):\n    return x + 0\n"}))
    path.write_bytes(pack(forged | {"signature": contents(path)["signature"]}))


def load(path, keys):
    with pytest.warns(kopt.FallbackWarning):  # the sample is for a GPU
        return kopt.load(torch.nn.Identity(), path, trusted_keys=keys)


def test_the_command_signs_in_place_and_changes_no_member(tmp_path, capsys):
    path, key = tmp_path / "model.kopt", tmp_path / "my kéy.pem"
    write_bundle(sample_bundle(), path)
    before = contents(path)
    key.write_bytes(b"\xef\xbb\xbf" + PRIVATE.replace(b"\n", b"\r\n"))
    with pytest.raises(SystemExit, match="0"):
        main(["sign", str(path), "--key", str(key)])
    assert kopt.inspect(path).signed_by in capsys.readouterr().out
    assert {name: content for name, content in contents(path).items() if name != "signature"} == before
    (tmp_path / "key.pub").write_bytes(PUBLIC)
    for keys in (tmp_path / "key.pub", PUBLIC.decode(), [OTHER_PUBLIC, PUBLIC]):
        assert "verify" in kopt.status(load(path, keys)).fallbacks[0]


def test_an_unsigned_foreign_or_altered_bundle_is_refused_before_it_is_parsed(signed, monkeypatch):
    def refusal(key=PUBLIC):
        with monkeypatch.context() as patch, pytest.raises(kopt.BundleError) as caught:
            patch.setattr(members, "_decode", None)
            kopt.load(torch.nn.Identity(), signed, trusted_keys=[key])
        return str(caught.value)

    assert f"signed by the key {kopt.inspect(signed).signed_by}" in refusal(OTHER_PUBLIC)
    forge(signed)
    assert "altered after it was signed" in refusal()
    signed.write_bytes(pack(contents(signed) | {"signature": b"[" * 4000}))
    assert "signature is malformed" in refusal()
    write_bundle(sample_bundle(), signed)
    assert "not signed" in refusal()


def test_no_changed_byte_of_a_signed_bundle_changes_what_loads(signed):
    data, rng, trusted = signed.read_bytes(), random.Random(0), public_keys(PUBLIC)
    for at in rng.sample(range(len(data)), 500):
        signed.write_bytes(data[:at] + bytes([data[at] ^ rng.randrange(1, 256)]) + data[at + 1 :])
        try:
            assert read_bundle(signed, trusted=trusted).bundle == sample_bundle()
        except kopt.BundleError as error:
            assert str(signed) in str(error)


def test_stamping_a_signed_bundle_needs_its_key_or_drops_the_signature(signed):
    copy, evidence = signed.with_name("copy.kopt"), sample_bundle().evidence[0]
    for key in (None, OTHER_PRIVATE):
        with pytest.raises(kopt.UsageError, match="--drop-signature"):
            kopt.verify(torch.nn.Identity(), (), signed, stamp_to=copy, key=key)
    for stamp, trusted in [(stamp_for(copy, PRIVATE, False), public_keys(PUBLIC)), (stamp_for(copy, None, True), None)]:
        stamp.write(stamp.open(str(signed)).bundle, evidence)
        opened = read_bundle(copy, trusted=trusted)
        assert (len(opened.bundle.evidence), bool(opened.signed_by)) == (2, bool(trusted))


def test_a_stamp_does_not_sign_an_altered_bundle(signed):
    forge(signed)
    with pytest.raises(kopt.BundleError, match="altered after"):
        kopt.verify(torch.nn.Identity(), (), signed, stamp_to=signed, key=PRIVATE)


@pytest.mark.parametrize(
    ("use", "key", "words"),
    [
        (Signer, PUBLIC, "not an Ed25519 private key"),
        (Signer, pair(ec.generate_private_key(ec.SECP256R1()))[0], "not an Ed25519 private key"),
        (Signer, pair(ed25519.Ed25519PrivateKey.generate(), pem.BestAvailableEncryption(b"x"))[0], "is encrypted"),
        (Signer, "missing.pem", "Cannot read the key missing.pem"),
        (public_keys, PRIVATE.decode(), "not an Ed25519 public key"),
        (public_keys, [], "is empty"),
        (public_keys, [None], "is a NoneType"),
    ],
    ids=range(7),
)
def test_a_bad_key_is_named_and_never_quoted(use, key, words):
    with pytest.raises(kopt.UsageError, match=words) as caught:
        use(key)
    assert "BEGIN" not in str(caught.value)


def test_without_the_extra_a_signed_bundle_still_opens_and_a_key_names_the_extra(signed, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("cryptography")]:
        monkeypatch.setitem(sys.modules, name, None)
    assert kopt.inspect(signed).signed_by
    with pytest.raises(kopt.UsageError, match="`sign` extra"):
        public_keys(PUBLIC)
