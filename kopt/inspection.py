"""What a bundle holds, without running any of it or importing torch."""

import os

from kopt.bundle.archive import read_bundle
from kopt.results import Inspection


def inspect(path: str | os.PathLike[str]) -> Inspection:
    """The stitch map, evidence and build record of a bundle. Raises BundleError if the file is not sound."""
    opened = read_bundle(path)
    bundle = opened.bundle
    return Inspection(
        opened.path, opened.sha256, opened.format, bundle.stitch, bundle.evidence, bundle.build, opened.signed_by
    )
