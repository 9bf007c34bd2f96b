import hashlib
import json
import zipfile
from pathlib import Path

import msgspec
import pytest
from bundles import sample_bundle

from kopt.bundle.json_schema import json_schema
from kopt.bundle.schema import GateResult
from kopt.bundle.writer import write_bundle
from kopt.errors import Cause
from kopt.graph.fingerprint import fingerprint
from kopt.graph.ir import Graph, Node, Ref, Tensor

ARTIFACTS = Path(__file__).parents[2] / "artifacts"
SCHEMA = json.loads((ARTIFACTS / "bundle-v2.schema.json").read_text())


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
    remedy = "run: python -m kopt.bundle.json_schema > artifacts/bundle-v2.schema.json"
    assert unordered(json.loads(json.dumps(json_schema()))) == unordered(SCHEMA), remedy


def test_real_members_fit_the_schema_and_wrong_ones_do_not(tmp_path):
    jsonschema = pytest.importorskip("jsonschema")
    write_bundle(sample_bundle(), tmp_path / "a.kopt")
    for path in (*ARTIFACTS.rglob("*.kopt"), tmp_path / "a.kopt"):
        members = json_members(path)
        jsonschema.validate(members, SCHEMA)
    members["evidence/0.json"]["gates"][0]["status"] = "fine"
    with pytest.raises(jsonschema.ValidationError, match="'fine'"):
        jsonschema.validate(members, SCHEMA)


def test_a_cause_of_a_later_release_is_read():
    gate = msgspec.json.decode(b'{"gate": "region", "status": "failed", "cause": "gremlins"}', type=GateResult)
    assert gate.cause is Cause.OTHER and "enum" not in SCHEMA["$defs"]["Cause"]


def test_the_specification_s_example_gives_the_real_fingerprint():
    specification = (ARTIFACTS.parent / "docs/bundle-format.md").read_text()
    text = specification.split("```json\n")[1].split("\n")[0]
    vector = Tensor((4,), (1,), "float32", "cpu")
    graph = Graph((Node("input", "data", vector), Node("aten.relu.default", "pointwise", vector, (Ref(0),))), (1,))
    assert fingerprint(graph) == hashlib.sha256(text.encode()).hexdigest()[:32]
