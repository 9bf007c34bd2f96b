"""The format's JSON Schema. `python -m kopt.bundle.json_schema` prints it."""

import json
from typing import Any

import msgspec

from kopt.bundle.members import REPLACEMENT_ID, CompileArguments
from kopt.bundle.schema import FORMAT_VERSION, BuildRecord, Evidence, Manifest, Stitch


def json_schema() -> dict[str, Any]:
    """Describes an object that maps the name of each JSON member to its content."""
    kinds = (Manifest, Stitch, BuildRecord, Evidence, CompileArguments)
    (manifest, stitch, build, evidence, arguments), definitions = msgspec.json.schema_components(kinds)
    definitions["Manifest"]["properties"]["format"] = {"type": "integer", "minimum": 1, "maximum": FORMAT_VERSION}
    definitions["Stitch"]["properties"]["compile"] = arguments
    definitions["Replacement"]["properties"]["id"]["pattern"] = f"^{REPLACEMENT_ID}$"
    # The list is open, since a reader takes a cause that it does not know as "other".
    definitions["Cause"] |= {"type": "string", "examples": definitions["Cause"].pop("enum")}
    for definition in definitions.values():
        # Python versions differ in how they indent docstrings.
        definition["description"] = " ".join(definition["description"].split())
    members = {"manifest.json": manifest, "stitch.json": stitch, "evidence/build.json": build}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"The JSON members of a kopt bundle, by name, in formats up to {FORMAT_VERSION}",
        "type": "object",
        "properties": members,
        "patternProperties": {r"^evidence/[0-9]+\.json$": evidence},
        "required": list(members),
        "additionalProperties": False,
        "$defs": definitions,
    }


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=2))
