import json
import zipfile
from pathlib import Path

import jsonschema
import pytest
from bundles import sample_bundle

from kopt.bundle.archive import write_bundle
from kopt.bundle.json_schema import json_schema

ARTIFACTS = Path(__file__).parents[2] / "artifacts"
SCHEMA = json.loads((ARTIFACTS / "bundle-v1.schema.json").read_text())


def json_members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: json.loads(archive.read(name)) for name in archive.namelist() if name.endswith(".json")}


def unordered(value):
    """msgspec's versions list a union's types in different orders."""
    if isinstance(value, dict):
        return {key: unordered(item) for key, item in value.items()}
    if isinstance(value, list):
        return sorted(json.dumps(unordered(item), sort_keys=True) for item in value)
    return value


def test_the_published_schema_is_current():
    remedy = "run: python -m kopt.bundle.json_schema > artifacts/bundle-v1.schema.json"
    assert unordered(json.loads(json.dumps(json_schema()))) == unordered(SCHEMA), remedy


def test_real_members_fit_the_schema_and_wrong_ones_do_not(tmp_path):
    write_bundle(sample_bundle(), tmp_path / "a.kopt")
    for path in (*ARTIFACTS.rglob("*.kopt"), tmp_path / "a.kopt"):
        members = json_members(path)
        jsonschema.validate(members, SCHEMA)
    members["evidence/0.json"]["gates"][0]["status"] = "fine"
    with pytest.raises(jsonschema.ValidationError, match="'fine'"):
        jsonschema.validate(members, SCHEMA)
