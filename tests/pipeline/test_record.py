"""What a build records for `kopt report`, on a pretend device."""

import time

import msgspec
import pretend
from msgspec import structs
from pretend import Device, agents, build, role, source
from scripted_server import call, scripted_server

from kopt.pipeline.record import launches, search_tree


def search(folder, handler=agents, device=None, **options):
    with scripted_server(handler) as server:
        return build(folder, device, llm_url=server.url, **options)


def test_the_tree_leads_from_the_kept_candidate_back_to_the_first(tmp_path):
    bundle = search(tmp_path)
    tried = bundle.build.tried
    (kept,) = [one for one in tried if one.outcome == "kept"]
    parent = tried[kept.parent]
    root = tried[parent.parent]
    assert (kept.id, kept.direction, kept.plan) == (bundle.stitch.replacements[0].id, "wider loads", "times 1.5")
    assert [(one.speedup, one.iteration) for one in (root, parent, kept)] == [(2.0, 0), (3.0, 1), (4.5, 2)]
    assert (root.origin, root.parent, root.plan) == ("agent:fusion", None, "one pass instead of two")
    assert root.rejected == ("Failed the region gate: On the draw negated, output 0 is off.",)
    assert [one.outcome for one in tried if one.speedup == 1.0] == ["slower"]


def test_failed_plans_dropped_candidates_and_repairs_are_recorded(tmp_path):
    def handler(request):
        if role(request) != "writer":
            return agents(request)
        words = "" if "logits drift" in request.text else "WRONG" if "Carry out" in request.text else "DRIFTS"
        return call("submit", {"source": source(5.0, words)})

    tried = search(tmp_path, handler, iterations=1, attempts=2).build.tried
    at = next(i for i, one in enumerate(tried) if one.origin == "agent:fusion")
    assert (tried[at].outcome, tried[at].detail) == ("dropped", "Failed the model gate: The logits drift.")
    children = [(one.origin, one.outcome, len(one.rejected)) for one in tried if one.parent == at]
    assert children == [("agent:executor", "failed", 2)] * 2 + [("agent:repair", "kept", 0)]


def test_the_record_is_the_same_in_whatever_order_equal_replies_come(tmp_path):
    def delaying(plan):
        def handler(request):
            if role(request) == "writer" and "Carry out" in request.text:
                time.sleep(0.2 * (plan in request.text))
                return call("submit", {"source": source(7.0), "summary": "the same"})
            return agents(request)

        return handler

    first, second = (search(tmp_path / plan, delaying(plan), iterations=1).build for plan in ("times 1.5", "times 0.5"))
    assert first.tried == second.tried
    assert [one.outcome for one in first.tried if one.speedup == 7.0] == ["kept", "unused"]


class WithPaths(Device):
    def ProfileModel(self, job):
        profile = super().ProfileModel(job)
        sources = dict.fromkeys(profile.sources[0][0], '#include "/home/me/cache/prefix.h"\n' + "x = a / b\n" * 9000)
        return structs.replace(profile, sources=((sources,),))


def test_every_launch_and_the_displaced_source_are_recorded_without_folders(tmp_path):
    def handler(request):
        if role(request) == "planner":
            return call("submit_plans", {"plans": [{"direction": "d", "plan": "times 2 /home/me/x.py " + "y" * 9000}]})
        return agents(request)

    bundle = search(tmp_path, handler, WithPaths(pretend.matmul_then_scan), iterations=1)
    (profile,) = bundle.build.profiles
    assert ([launch.name for launch in profile.launches], profile.count, profile.ms) == (["mm", "cumsum"], 2, 20.0)
    displaced = bundle.build.displaced[bundle.stitch.replacements[0].id]
    assert "torch.ops.aten.mm.default" in displaced.region and list(displaced.kernels) == ["cumsum"]
    assert displaced.kernels["cumsum"].startswith('#include "prefix.h"\nx = a / b\n')
    stored = msgspec.json.encode(bundle.build)
    assert b"/home" not in stored and b"times 2 x.py" in stored and len(stored) < 30_000


def test_a_record_over_its_cap_is_cut_short_and_says_so(tmp_path, monkeypatch):
    whole = search(tmp_path).build
    monkeypatch.setattr(launches, "MAX_PART_BYTES", 100)
    monkeypatch.setattr(search_tree, "MAX_PART_BYTES", 600)
    cut = search(tmp_path).build
    assert 0 < len(cut.tried) < len(whole.tried) and cut.tried == whole.tried[: len(cut.tried)]
    assert f"the last {len(whole.tried) - len(cut.tried)} candidates" in cut.notes[-1]
    assert (len(cut.profiles[0].launches), cut.profiles[0].count, cut.displaced) == (1, 2, {})
