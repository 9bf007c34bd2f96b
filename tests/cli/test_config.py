"""Options from flags, variables and pyproject.toml."""

import json
import os

import pytest
from scripted_server import call, fail, in_turn, say, scripted_server

from kopt import SpecError, UsageError
from kopt.config import configure
from kopt.options import Options
from kopt.pipeline import doctor
from kopt.spec import split_spec

LINES = {"build": "m.py", "verify": "m.kopt m.py", "check": "m.py new.py", "explain": "m.py"}
URL, SECRET = "http://127.0.0.1:9/v1", "sk-0123456789"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Writes the table, and sets the variables. The current folder is one below the file's."""
    root = tmp_path / "mon projet été"
    for folder in ("models", ".git"):
        (root / folder).mkdir(parents=True)
    monkeypatch.chdir(root / "models")
    for name in [name for name in os.environ if name.startswith(("KOPT_", "OPENAI_"))]:
        monkeypatch.delenv(name)

    def write(table="", **variables):
        (root / "pyproject.toml").write_text(f"[project]\nname = 'é'\n[tool.kopt]\n{table}\n", encoding="utf-8")
        for name, value in variables.items():
            monkeypatch.setenv(f"KOPT_{name}", value)
        return root

    return write


@pytest.fixture
def given(kopt, library):
    """The SPEC and the options that a command hands to the library."""

    def run(command, flags=""):
        calls = library(command, UsageError("reached"))
        assert "reached" in kopt(command, *LINES[command].split(), *flags.split()).err
        return calls[0][0], next(argument for argument in calls[0] if isinstance(argument, Options))

    return run


def test_flags_beat_variables_and_variables_beat_the_file(project, given):
    project("seed = 1\nworkers = 1\njob-timeout = 1\ndevice = 'cuda'", SEED="2", WORKERS="2", JOB_TIMEOUT="")
    spec, options = given("build", "--seed 0")
    assert (spec.device, options) == ("cuda", Options(seed=0, workers=2, job_timeout=1))
    assert configure({"seed": 0, "workers": None}) == options
    assert given("build", "--device cpu")[0].device == "cpu"


def test_variables_are_parsed_by_their_option_s_type(project):
    project(QUIET="1", NCU="off", MEMORY="False", DEVICES="0, 2", MAX_EXTRA_MEMORY="2KiB", TOLERANCE="1e-3", RAY="7")
    expected = {"devices": (0, 2), "max_extra_memory": 2048, "tolerance": 1e-3, "ray": "7"}
    assert configure({}) == Options(quiet=True, ncu=False, memory=False, **expected)


def test_rules_are_a_list_or_a_word_in_every_source(project, given):
    project("rules = ['norm', 'scan']")
    assert given("build")[1].rules == given("explain")[1].rules == ("norm", "scan") and given("check")[1].rules is None
    assert [given("build", f"--rules {text}")[1].rules for text in ("none", "all", "pool")] == [(), None, ("pool",)]
    project("rules = 'none'", RULES="pool, norm")
    assert (configure({}).rules, configure({"rules": []}).rules) == (("pool", "norm"), ())


@pytest.mark.parametrize("command", ["build", "explain"])
def test_an_unknown_rule_is_refused_before_the_model_is_loaded(kopt, command):
    for rules, remedy in (("norm,flash-attention", "Did you mean 'flash_attention'?"), ("xyz", "Known: reduce_first")):
        done = kopt(command, "absent.py", "--rules", rules)
        assert done.code == 2 and remedy in done.err


def test_compile_arguments_merge_across_the_sources(project, given):
    project("mode = 'max-autotune'\ncompile.options = {triton.cudagraphs = true, a = 1}", COMPILE='{"fullgraph":true}')
    options = {"triton.cudagraphs": True, "a": 2}
    expected = {"mode": "max-autotune", "fullgraph": True, "options": options}
    assert given("explain", "--compile-option a=2")[1].compile == expected
    assert given("check", "--mode default")[1].compile["mode"] == "default"


def test_a_command_takes_only_the_options_that_apply_to_it(project, given):
    project("seed = 5\nvendor = 'keep'\nspeed_gate = false\nllm-model = 'm'\nprecompile = true\nmode = 'default'")
    mode = {"mode": "default"}
    assert given("verify")[1] == Options(seed=5)
    assert given("verify", "--stamp -o new.kopt")[1] == Options(seed=5, precompile=True)
    assert given("explain")[1] == Options(seed=5, vendor="keep", compile=mode)
    assert given("check")[1] == Options(seed=5, speed_gate=False, compile=mode)


def test_every_boolean_of_the_file_can_be_overridden(project, given):
    project("quiet = true\nprecompile = true\nspeed-gate = false\nmemory = false\nncu = false")
    assert given("build")[1] == Options(quiet=True, precompile=True, speed_gate=False, memory=False, ncu=False)
    assert given("build", "--no-quiet --no-precompile --speed-gate --memory --ncu")[1] == Options()


def test_a_stronger_source_sets_aside_what_conflicts_with_it(project):
    project(f"llm-url = '{URL}'\nllm-model = 'm'\nrequire-speedup = 2")
    assert configure({"llm_url": "", "speed_gate": False}) == Options(speed_gate=False)
    assert configure({"llm_batch": "b"}) == Options(llm_batch="b", llm_model="m", require_speedup=2)


def test_paths_in_the_file_are_relative_to_it(project):
    root = project("work-dir = 'w'\nstart-from = 'old/m.kopt'\nmemory-file = '~/m.json'")
    options = configure({})
    assert (options.work_dir, options.start_from) == (str(root / "w"), str(root / "old/m.kopt"))
    assert options.memory_file == os.path.expanduser("~/m.json")
    project("work-dir = 'w'", WORK_DIR="v")
    assert configure({}).work_dir == "v"


def test_the_nearest_table_within_the_repository_is_used(project):
    root = project("seed = 1")
    (root / "models/pyproject.toml").write_text("[project]\nname = 'models'\n")
    assert configure({}).seed == 1
    (root / "pyproject.toml").rename(root.parent / "pyproject.toml")
    assert configure({}).seed == 0


def test_a_file_saved_on_windows_is_read(project):
    (project() / "pyproject.toml").write_bytes("\ufeff[tool.kopt]\r\nray = 'été'\r\n".encode())
    assert configure({}).ray == "été"
    (project() / "pyproject.toml").write_text("[tool.kopt]\n", encoding="utf-16")
    with pytest.raises(UsageError, match="Save it as UTF-8"):
        configure({})


@pytest.mark.parametrize(
    ("table", "variables", "flags", "words"),
    [
        ("beam-widht = 2", {}, "", ["'beam-widht'", "pyproject.toml", "Did you mean 'beam_width'?"]),
        ("max-token = 2", {}, "", ["Did you mean 'max_tokens'?"]),
        ("no-ncu = true", {}, "", ["Did you mean 'ncu'?"]),
        ("from = 'a'", {}, "", ["Did you mean 'start_from'?"]),
        ("compile = {mod = 'a'}", {}, "", ["compile in [tool.kopt]", "Did you mean 'mode'?"]),
        ("", {"REQUIRE_SPEDUP": "2"}, "", ["Did you mean KOPT_REQUIRE_SPEEDUP?"]),
        ("workers = 0", {}, "", ["workers in [tool.kopt] of", "été/pyproject.toml", ">= 1"]),
        ("quiet = 'no'", {}, "", ["quiet in [tool.kopt]", "`bool`"]),
        ("mode = 3", {}, "", ["mode in [tool.kopt]"]),
        ("work-dir = 'a'\nwork_dir = 'b'", {}, "", ["set twice"]),
        ("seed = ", {}, "", ["pyproject.toml is not valid TOML", "line 4"]),
        ("", {"WORKERS": "many"}, "", ["KOPT_WORKERS"]),
        ("", {"DEVICE": "tpu"}, "", ["KOPT_DEVICE", "'tpu'"]),
        ("", {"COMPILE": "{"}, "", ["KOPT_COMPILE", "JSON"]),
        ("", {}, "--max-extra-memory lots", ["--max-extra-memory", "'lots'"]),
        ("", {"LLM_MODEL": "m"}, "", ["Only KOPT_LLM_MODEL is set"]),
        (f"api-key = '{SECRET}'", {}, "", ["api-key in [tool.kopt]", "KOPT_API_KEY"]),
        (f"llm-url = 'http://me:{SECRET}@127.0.0.1:9'", {}, "", ["llm-url in [tool.kopt]", "KOPT_API_KEY"]),
        (f"llm-url = '{URL}?api-version=1&key={SECRET}'", {}, "", ["llm-url in [tool.kopt]", "KOPT_API_KEY"]),
    ],
)
def test_an_error_says_where_the_value_came_from(project, kopt, library, table, variables, flags, words):
    project(table, **variables)
    calls = library("build", UsageError("reached"))
    done = kopt("build", "m.py", *flags.split())
    assert (done.code, calls) == (2, [])
    assert [word for word in words if word not in done.err] == []
    assert SECRET not in done.err


@pytest.mark.parametrize(
    ("name", "encoding", "text", "words"),
    [
        ("mon modèle.py", "utf-16", "mon modèle.py:make", "Save it as UTF-8"),
        ("mon modèle.py", "utf-8", "./mon modèle:make", "Did you mean ./mon modèle.py:make?"),
        ("MODEL.PY", "utf-8", "MODEL.PY", "ends in `.py`"),
    ],
)
def test_a_spec_file_that_python_would_not_read_is_refused_with_the_cause(project, name, encoding, text, words):
    (project() / "models" / name).write_text("import torch\n", encoding=encoding)
    with pytest.raises(SpecError) as caught:
        split_spec(text)
    assert words in str(caught.value)


def test_variables_of_other_programs_are_left_alone(project):
    project(PORT="tcp://10.0.0.1:80", SERVICE_HOST="10.0.0.1", DISABLE="1", LOCK_DIR="x", API_KEY=SECRET)
    assert configure({}) == Options()


def test_doctor_asks_an_endpoint_only_if_one_is_configured(project, kopt, monkeypatch):
    assert [finding.name for finding in doctor.configuration()] == ["configuration"]
    monkeypatch.setattr(doctor, "SUPPORTED", {})
    cases = [(call("profile", {"aspect": "kernels"}), 0, "ok"), (say("OK"), 0, "warning")]
    cases += [(fail(401, f"Bad key {SECRET}"), 5, "problem"), (fail(429, "insufficient_quota"), 5, "problem")]
    for response, code, status in cases:
        with scripted_server(in_turn(response)) as server:
            project(f"llm-url = '{server.url}'", LLM_MODEL="m", API_KEY=SECRET)
            done = kopt("doctor", "--json")
        *_, configuration, endpoint = json.loads(done.out)["findings"]
        assert (done.code, endpoint["name"], endpoint["status"]) == (code, "endpoint", status)
        assert "llm_model from KOPT_* variables; llm_url from" in configuration["detail"]
        assert SECRET not in done.out


def test_fields_of_a_request_come_from_all_sources(project, kopt, monkeypatch):
    monkeypatch.setattr(doctor, "SUPPORTED", {})
    project("llm-options = { seed = 1, top_p = 0.5 }", LLM_OPTIONS='{"seed": 2}')
    with scripted_server(in_turn(say("OK"))) as server:
        kopt("doctor", "--llm-url", server.url, "--llm-model", "m", "--llm-option", "reasoning_effort=low")
    assert {"seed": 2, "top_p": 0.5, "reasoning_effort": "low"}.items() <= server.requests[0].body.items()


@pytest.mark.parametrize(("field", "words"), [("messages", "fills in"), ("api_key", "may hold no key")])
def test_some_fields_of_a_request_are_refused(project, field, words):
    project(f"llm-options = {{ {field} = '{SECRET}' }}")
    with pytest.raises(UsageError, match=words) as caught:
        configure({})
    assert SECRET not in str(caught.value)


def test_doctor_reports_a_bad_configuration(project):
    project("sed = 1")
    (finding,) = doctor.configuration()
    assert finding.status == "problem" and "Did you mean 'seed'?" in finding.detail
