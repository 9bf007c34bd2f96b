"""The whole search, over HTTP against a scripted server, on a pretend device."""

import json
import shutil

import pretend
import pytest
from pretend import Device, agents, build, role, source, speedup
from scripted_server import Request, call, calls, complete, fail, say, scripted_server
from server_quirks import QUIRKS, limited_to

import kopt
from kopt.agents.memory.tracker import Outcome, read_tracker, record
from kopt.agents.prompting import count_tokens
from kopt.bundle.schema import GateResult
from kopt.pipeline.device import jobs
from kopt.pipeline.trajectories import trajectories
from kopt.progress import Progress


def search(folder, handler=agents, device=None, **options):
    with scripted_server(handler) as server:
        return build(folder, device, llm_url=server.url, **options), server.requests


def prompts(requests, name):
    return [request.messages[1]["content"] for request in requests if role(request) == name]


def writing(text, otherwise=agents):
    """Agents whose writers all submit `text(request)`."""
    return lambda request: (
        call("submit", {"source": text(request)}) if role(request) == "writer" else otherwise(request)
    )


def test_the_search_fuses_fixes_and_improves_over_two_iterations(tmp_path):
    bundle, requests = search(tmp_path)
    (replacement,) = bundle.stitch.replacements
    assert (replacement.origin, speedup(bundle)) == ("agent:executor", pytest.approx(2 * 1.5 * 1.5))
    assert len(bundle.stitch.calls[0].graphs[0].placements[0].displaces) == 2
    first, *later = dict.fromkeys(prompts(requests, "planner"))
    assert "memory SOL 60%" in first and "Loads waste sectors" in first and "Guideline:" in first
    assert all(
        "A lesson from the summariser" in text and "wider loads: 10 ms became 6.667 ms" in text for text in later
    )
    assert later and bundle.build.llm.calls == len(requests) - 1  # the first only checks the endpoint
    assert bundle.build.llm.prompt_tokens > bundle.build.llm.largest_prompt_tokens > 0
    (fusion,) = [one for one in trajectories(str(tmp_path)) if one.slot.role == "fusion"]
    assert [(attempt.passed, attempt.gate) for attempt in fusion.attempts] == [(False, "region"), (True, None)]
    assert [message["role"] for message in fusion.messages] == ["system", "user", *["assistant", "tool"] * 2]


@pytest.mark.parametrize("quirk", QUIRKS)
def test_the_search_reaches_the_same_result_on_every_kind_of_endpoint(tmp_path, quirk):
    bundle, _ = search(tmp_path, QUIRKS[quirk](agents))
    assert speedup(bundle) == pytest.approx(4.5)


def test_a_small_context_gets_shorter_prompts(tmp_path):
    device = Device(pretend.matmul_then_scan)
    bundle, requests = search(tmp_path, limited_to(10_000, agents), device)
    assert max(len(request.text) for request in requests) > 10_000
    assert any("# folded" in request.text for request in requests)
    assert [one.origin for one in bundle.stitch.replacements] == ["agent:executor"]


def test_a_finished_build_replays_with_no_endpoint_and_no_device_work(tmp_path):
    first, _ = search(tmp_path)
    counts, device = read_tracker(tmp_path / "memory.json"), Device()
    again, requests = search(tmp_path, lambda request: fail(401), device)
    assert (again, requests, [type(job) for job in device.jobs]) == (first, [], [jobs.TraceModel])
    assert read_tracker(tmp_path / "memory.json") == counts and counts.tallies


def test_an_endpoint_that_dies_leaves_the_best_so_far_and_a_rerun_pays_only_for_the_rest(tmp_path, capsys):
    bundle, before = search(tmp_path, lambda request: fail(402) if role(request) == "summariser" else agents(request))
    assert speedup(bundle) == pytest.approx(3.0)
    assert "stopped early" in " ".join(bundle.build.notes) and "Warning" in capsys.readouterr().err
    bundle, after = search(tmp_path)
    assert speedup(bundle) == pytest.approx(4.5)
    answered = [request.body for request in before if role(request) != "summariser"]
    assert after and not [request for request in after if request.body in answered]


def test_an_unusable_endpoint_is_an_error_before_any_work(tmp_path):
    with scripted_server(lambda request: fail(401)) as server, pytest.raises(kopt.ResourceError, match="401"):
        kopt.build(None, None, tmp_path / "m.kopt", llm_url=server.url, llm_model="m", work_dir=tmp_path)


def test_a_token_budget_stops_the_questions(tmp_path):
    bundle, requests = search(tmp_path, max_tokens=1)
    assert [role(request) for request in requests] == ["check", "analyst"]
    assert bundle.stitch.replacements == () and "stopped early" in bundle.build.notes[0]


def test_two_flat_iterations_end_the_search(tmp_path):
    search(tmp_path, writing(lambda request: source(2.0)), iterations=5)
    assert max(one.slot.iteration for one in trajectories(str(tmp_path))) == 2


@pytest.mark.parametrize("word", ["SLOWS", "LAGS"])
def test_the_search_starts_from_the_rule_and_never_does_worse(tmp_path, word):
    def unfused(request):
        return call("decide", {"fuse": []}) if role(request) == "analyst" else agents(request)

    def slows_the_model(request):
        return source(50.0, word) if "aten.mm" in request.text else "not Python"

    device = Device(pretend.matmul_then_scan)
    bundle, requests = search(tmp_path, writing(slows_the_model, unfused), device)
    assert "split_product" in prompts(requests, "planner")[0]
    assert [one.origin for one in bundle.stitch.replacements] == ["rule:split_matmul"]
    assert "The agents added nothing to the rules' result for call 0." in bundle.build.notes
    reasons = " ".join(decision.reason for decision in bundle.build.decisions)
    assert "synthesis agent gave up: failed the static gate" in reasons
    assert any(isinstance(job, jobs.GateSpeed) and job.against for job in device.jobs) == (word == "LAGS")
    assert max(count_tokens(json.dumps(request.body["messages"]).replace("\\n", "\n")) for request in requests) < 12_000


def test_the_user_sees_each_regions_best_time_and_tokens_and_what_the_agents_added(tmp_path, monkeypatch):
    said = []
    monkeypatch.setattr(Progress, "say", lambda _, text: said.append(text))
    bundle, _ = search(tmp_path, iterations=1)
    (line,) = (text for text in said if "after iteration 1 of 1" in text)
    total = bundle.build.llm.prompt_tokens + bundle.build.llm.completion_tokens
    assert "takes 6.667 ms (3.00x Inductor's speed, by agent:executor)" in line and f"here, {total:,} in all" in line
    assert "Call 0 is 3.00x as fast with the agents as with the rules alone." in bundle.build.notes


def test_a_failure_in_the_whole_model_goes_back_at_most_twice(tmp_path):
    def mends(request):
        return source(2.5) if "The logits drift" in request.text else source(3.0, "DRIFTS")

    bundle, _ = search(tmp_path / "mended", writing(mends), iterations=0)
    assert [one.origin for one in bundle.stitch.replacements] == ["agent:repair"]
    bundle, requests = search(tmp_path / "not", writing(lambda request: source(3.0, "DRIFTS")), iterations=0)
    assert bundle.stitch.replacements == () and len(prompts(requests, "writer")) == 3


def test_vendor_keep_shows_the_agents_no_library_call(tmp_path):
    bundle, requests = search(tmp_path, device=Device(pretend.matmul_then_scan), vendor="keep")
    assert bundle.stitch.replacements and not any("aten.mm" in request.text for request in requests)


def test_the_ablation_switches_take_their_parts_away(tmp_path):
    bundle, requests = search(tmp_path, memory=False, ncu=False, beam_width=1, plans=1)
    text = " ".join(prompts(requests, "planner"))
    assert "Guideline" not in text and "SOL 60%" not in text and "no hardware counters" in text
    assert not prompts(requests, "summariser") and not (tmp_path / "memory.json").exists()
    assert "Nsight Compute is turned off" in " ".join(bundle.build.notes)


def test_earlier_builds_warn_the_planner(tmp_path):
    record(tmp_path / "memory.json", [Outcome(str(i), "reduction", "persistent tiles", False) for i in range(3)])
    _, requests = search(tmp_path)
    assert "AVOID: persistent tiles" in prompts(requests, "planner")[0]


def test_a_model_that_only_chats_costs_a_bounded_number_of_calls(tmp_path):
    bundle, requests = search(tmp_path, lambda request: say("What a fine kernel."))
    assert bundle.stitch.replacements == ()
    assert len(requests) == 1 + 2 + 2 * 4 * 2  # the check, the analyst, and four attempts on two regions, asked twice


def test_a_refusal_is_quoted_on_the_terminal_and_not_in_the_bundle(tmp_path, capsys):
    def refuses(request):
        return agents(request) if role(request) == "check" else fail(400, "see http://wiki.internal/\x1b[2J")

    bundle, _ = search(tmp_path, refuses)
    out, err = capsys.readouterr()
    assert "wiki.internal" not in repr(bundle) and "the endpoint refused" in bundle.build.decisions[0].reason
    assert (out, err.count("wiki.internal"), err.count("\x1b")) == ("", 1, 0)


def test_a_bundle_holds_no_control_character_and_no_path_of_a_model(tmp_path):
    def odd(request):
        submit = call("submit", {"source": source(2.0), "summary": "fast\x1b[2J\u202e\n" + "x" * 9999})
        return submit if role(request) == "writer" else agents(request)

    bundle, _ = search(tmp_path, odd, iterations=0, llm_model="/home/me/models/small.gguf")
    (summary,) = [one.summary for one in bundle.stitch.replacements]
    assert summary.isprintable() and len(summary) == 200 and bundle.build.llm.model == "small.gguf"


def test_one_source_from_two_executors_takes_one_place_among_the_finalists(tmp_path):
    def twins(request):
        return source(3.0, "DRIFTS") if "times" in request.text or "drift" in request.text else source(2.0)

    bundle, _ = search(tmp_path, writing(twins), iterations=1)
    assert [one.origin for one in bundle.stitch.replacements] == ["agent:fusion"]


def test_a_planner_that_calls_without_end_gets_a_bounded_number_of_answers(tmp_path):
    def floods(request):
        many = calls(*(("search_memory", {"query": f"q{i}"}) for i in range(500)))
        return many if role(request) == "planner" and len(request.messages) == 2 else agents(request)

    bundle, requests = search(tmp_path, floods, iterations=1)
    assert speedup(bundle) == pytest.approx(3.0) and max(len(request.messages) for request in requests) < 50


def test_a_plan_that_was_cut_short_counts_once_and_as_what_it_came_to(tmp_path):
    def second_try(answer):
        def handler(request):
            if role(request) != "writer" or "times 1.5" not in request.text:
                return agents(request)
            return answer if "is off" in request.text else call("submit", {"source": source(9.0, "WRONG")})

        return handler

    search(tmp_path, second_try(fail(402)), iterations=1, plans=1)
    search(tmp_path, second_try(call("submit", {"source": source(3.0)})), iterations=1, plans=1)
    assert [(x.successes, x.attempts) for x in read_tracker(tmp_path / "memory.json").tallies] == [(1, 1)]
    assert [len(one.attempts) for one in trajectories(str(tmp_path)) if one.slot.role == "executor"] == [2]


def test_a_transient_failure_that_an_agent_has_heard_of_is_replayed(tmp_path):
    first, _ = search(tmp_path, device=pretend.Troubled(jobs.TryCandidate, 2))
    again, requests = search(tmp_path)
    assert (again, requests) == (first, [])


def test_unwritable_folders_are_named_before_any_long_work(tmp_path, capsys):
    (tmp_path / "file").touch()
    with pytest.raises(kopt.KoptError, match="Give --llm-batch a writable folder"):
        kopt.build(None, None, tmp_path / "m.kopt", llm_batch=tmp_path / "file/batch", llm_model="m")
    with pytest.raises(kopt.BatchPending):
        build(tmp_path, llm_batch=tmp_path / "batch", memory_file=tmp_path / "file/memory.json")
    assert "give --memory-file" in capsys.readouterr().err


def test_a_batch_that_was_turned_down_can_be_submitted_again(tmp_path):
    file = tmp_path / "batch/requests.jsonl"
    with pytest.raises(kopt.BatchPending):
        build(tmp_path, llm_batch=file.parent)
    submitted = file.read_text()
    answer = {"custom_id": json.loads(submitted)["custom_id"], "response": {"status_code": 401, "body": "no"}}
    file.rename(file.with_name("results.jsonl")).write_text(json.dumps(answer))
    with pytest.raises(kopt.ResourceError, match="submit"):
        build(tmp_path, llm_batch=file.parent)
    assert file.read_text() == submitted


def answer_batch(folder, handler):
    """Returns the roles that were asked."""
    lines = [json.loads(line) for line in (folder / "requests.jsonl").read_text().splitlines()]
    requests = [Request(line["url"], {}, line["body"]) for line in lines]
    with (folder / "results.jsonl").open("w") as results:
        for line, request in reversed(list(zip(lines, requests, strict=True))):
            response = {"status_code": 200, "body": complete(request, handler(request)).body}
            print(json.dumps({"custom_id": line["custom_id"], "response": response}), file=results)
    return [role(request) for request in requests]


def test_a_batch_build_goes_on_between_a_gpu_host_and_a_machine_without_one(tmp_path):
    def misspells_once(request):
        if role(request) == "writer" and len(request.messages) == 2 and "times" not in request.text:
            return call("submit", {"source": source(9.0, "MISSPELT")})
        return agents(request)

    folder, gpu, rounds = tmp_path / "0", True, []
    for step in range(1, 30):
        try:
            bundle = build(folder, Device(gpu=gpu), llm_batch=folder / "batch")
            break
        except kopt.BatchPending as pending:
            rounds.append((gpu, answer_batch(folder / "batch", misspells_once)))
            gpu = "need the GPU" in str(pending) and not rounds[-1][1]
            folder = shutil.copytree(folder, tmp_path / str(step))
    assert speedup(bundle) == pytest.approx(4.5)
    # The compile error was found and answered without a visit to the GPU.
    assert rounds[:4] == [(True, ["analyst"]), (False, ["writer"]), (False, ["writer"]), (False, [])]
    assert (folder / "batch/requests.jsonl").read_text() == ""


def test_repeated_layers_are_fused_in_every_place(tmp_path):
    def twice(x):
        return pretend.two_passes(pretend.two_passes(x))

    bundle, _ = search(tmp_path, device=Device(twice), iterations=0)
    assert [len(placement.nodes) for placement in bundle.stitch.calls[0].graphs[0].placements] == [2, 2]


def test_the_planners_follow_the_summariser_without_a_visit_to_the_gpu(tmp_path):
    def twice(x):
        return pretend.two_passes(pretend.two_passes(x))

    def ask(gpu):
        with pytest.raises(kopt.BatchPending):
            build(tmp_path, Device(twice, gpu=gpu), llm_batch=tmp_path / "batch")
        return set(answer_batch(tmp_path / "batch", agents))

    assert any(ask(gpu=True) == {"summariser"} for _ in range(20))
    assert ask(gpu=False) == {"planner"}


def test_noise_between_two_replayed_timings_is_not_the_agents_gain(tmp_path):
    class Noisy(Device):
        def GateSpeed(self, job):
            ms = 10.0 if job.against else 5.0 - 0.01 * len(job.staged.sources)
            return GateResult("speed", "passed", timing=pretend.timing(10.0, ms))

    bundle, _ = search(tmp_path, device=Noisy(), iterations=0, compile={"mode": "reduce-overhead"}, frozen=True)
    assert not bundle.sources
