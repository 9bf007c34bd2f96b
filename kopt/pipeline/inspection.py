"""What a bundle holds, without running any of it or importing torch."""

import os

from kopt.bundle.precompiled import parts
from kopt.bundle.reader import read_bundle
from kopt.pipeline.results import Inspection


def inspect(path: str | os.PathLike[str]) -> Inspection:
    """The stitch map, evidence and build record of a bundle. Raises BundleError if the file is not sound."""
    opened = read_bundle(path)
    bundle = opened.bundle
    content = bundle.stitch, bundle.evidence, bundle.build
    machines = tuple(machine for machine, _ in parts(bundle))
    return Inspection(opened.path, opened.sha256, opened.format, *content, opened.signed_by, machines)
