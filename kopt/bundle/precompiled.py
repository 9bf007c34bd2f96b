"""The parts of precompiled/: which machine each fits. Their code is only bytes here."""

import hashlib

import msgspec
from msgspec import Struct, structs

from kopt.bundle.compat import kind
from kopt.bundle.schema import Bundle, Environment


class Machine(Struct, frozen=True):
    """precompiled/<id>.json: where the code in <id>.bin was compiled.

    `processor` is a digest of the CPU's features, and is empty where the part holds no code for a CPU.
    """

    environment: Environment
    python: str
    kopt: str
    processor: str = ""


def with_part(bundle: Bundle, machine: Machine, code: bytes) -> Bundle:
    """The bundle with this code in place of any that it held for the machine, whichever kopt wrote that."""
    name = hashlib.sha256(_encode(structs.replace(machine, kopt=""))).hexdigest()[:16]
    added = {f"{name}.json": _encode(machine) + b"\n", f"{name}.bin": code}
    return structs.replace(bundle, precompiled=bundle.precompiled | added)


def parts(bundle: Bundle) -> list[tuple[Machine, bytes]]:
    """Members that this release cannot read are passed over: the bundle works without them."""
    found = []
    for name, content in sorted(bundle.precompiled.items()):
        stem = name.removesuffix(".json")
        if stem != name and f"{stem}.bin" in bundle.precompiled:
            try:
                found.append((msgspec.json.decode(content, type=Machine), bundle.precompiled[f"{stem}.bin"]))
            except (msgspec.DecodeError, UnicodeDecodeError):
                continue
    return found


def differences(there: Machine, here: Machine) -> list[str]:
    """Compiled code needs the very versions and device that it was compiled for, which evidence does not."""
    ours, theirs = _facts(here if there.processor else structs.replace(here, processor="")), _facts(there)
    return [
        f"{what} is {ours.get(what)} here and {theirs.get(what)} there"
        for what in ours | theirs
        if ours.get(what) != theirs.get(what)
    ]


def _facts(machine: Machine) -> dict[str, str]:
    environment = machine.environment
    return {
        "the device": kind(environment),
        "torch": environment.torch,
        "Triton": environment.triton,
        "Python": machine.python,
        "kopt": machine.kopt,
        "the digest of the CPU's features": machine.processor,
    } | {f"the flag {name}": value for name, value in environment.precision.items()}


def _encode(machine: Machine) -> bytes:
    return msgspec.json.encode(machine, order="deterministic")
